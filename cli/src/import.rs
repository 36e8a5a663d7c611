//! `weir import`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;

#[derive(clap::Subcommand)]
pub enum Import {
    /// Print RateLimitPolicies for envoyproxy/ratelimit's files, and name what cannot be carried over.
    Ratelimit {
        /// One of its files, a folder of them, or a file with their ConfigMap.
        path: PathBuf,
        /// The policies' namespace [default: the ConfigMap's].
        #[arg(long, short, env = "WEIR_NAMESPACE", value_name = "NS")]
        namespace: Option<String>,
        /// Let files share a domain, as its `MERGE_DOMAIN_CONFIG` does.
        #[arg(long, env = "WEIR_MERGE")]
        merge: bool,
    },
}

impl Import {
    pub fn run(&self) -> Result<()> {
        let Self::Ratelimit { path, namespace, merge } = self;
        let imported = weir_policy::import::ratelimit(path, namespace.as_deref(), *merge);
        crate::files::refuse(&imported.problems, path, &mut std::io::stderr())?;
        imported.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
        for policy in &imported.policies {
            write!(std::io::stdout(), "{}", crate::output::for_kubectl(policy)?)?;
        }
        Ok(())
    }
}
