//! The docs stay true to the product.

use anyhow::Result;
use weir_tests::checkout;
use weir_tests::weir::{self, Folder};

/// The text of every file with this ending under these paths of the checkout.
fn read_all(paths: &[&str], ending: &str) -> Result<String> {
    let entries = paths.iter().flat_map(|path| walkdir::WalkDir::new(checkout(path)));
    let files = entries.flatten().filter(|entry| entry.path().extension().is_some_and(|end| end == ending));
    Ok(files.map(|file| std::fs::read_to_string(file.path())).collect::<Result<_, _>>()?)
}

/// The one sample that is Envoy's config is run by the Envoy suite.
#[tokio::test]
async fn every_yaml_sample_in_the_docs_is_valid() -> Result<()> {
    let docs = read_all(&["README.md", "ARCHITECTURE.md", "docs"], "md")?;
    let samples: Vec<_> = docs.split("```").filter_map(|block| block.strip_prefix("yaml\n")).collect();
    let (for_envoy, policies): (Vec<_>, Vec<_>) = samples.into_iter().partition(|it| it.starts_with("- name: envoy."));
    assert!(policies.len() >= 6 && for_envoy.len() == 1);
    for policy in policies {
        let said = weir::run(&["validate", &Folder::with(policy)?.path("")]).await?.success()?;
        assert!(!said.contains(" 0 policies"), "{policy}");
    }
    Ok(())
}

#[test]
fn every_link_in_the_docs_leads_to_a_file_and_a_heading() -> Result<()> {
    let pages = std::fs::read_dir(checkout("docs"))?.flatten().map(|entry| entry.path());
    let pages = pages.chain(["README.md", "ARCHITECTURE.md"].map(checkout));
    for page in pages.filter(|path| path.extension().is_some_and(|end| end == "md")) {
        for link in std::fs::read_to_string(&page)?.split("](").skip(1).filter_map(|rest| rest.split(')').next()) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let file = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let slug = |line: &str| line.to_lowercase().replace(['#', '`', ',', '\''], "").trim().replace(' ', "-");
            let has = |text: String| text.lines().any(|line| line.starts_with('#') && slug(line) == heading);
            let leads = file.exists() && (heading.is_empty() || has(std::fs::read_to_string(&file)?));
            assert!(leads, "{}: {link}", page.display());
        }
    }
    Ok(())
}

#[test]
fn every_test_that_a_guarantee_names_exists() -> Result<()> {
    let (page, code) =
        (read_all(&["docs/guarantees.md"], "md")?, read_all(&["engine", "mesh", "ratelimit-server", "tests"], "rs")?);
    let names: Vec<_> = page.split('`').skip(1).step_by(2).filter(|name| name.contains('_')).collect();
    assert_ne!(names, [] as [&str; 0]);
    assert_eq!(names.iter().find(|name| !code.contains(&format!("fn {name}("))), None);
    Ok(())
}
