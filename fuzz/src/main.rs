//! libFuzzer over every target: `make fuzz`. An input's first byte picks the target.
#![no_main]

use weir_fuzz::TARGETS;

/// Into the folder that is the first argument.
fn write_seeds() -> std::io::Result<()> {
    let Some(folder) = std::env::args().nth(1).map(std::path::PathBuf::from).filter(|it| it.is_dir()) else {
        return Ok(());
    };
    for (first, target) in (0..).zip(&TARGETS) {
        for (index, seed) in (target.seeds)().iter().enumerate() {
            std::fs::write(folder.join(format!("{}-{index}", target.name)), [&[first], seed.as_slice()].concat())?;
        }
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(init: assert!(write_seeds().is_ok()), |input: &[u8]| {
    if let Some((&first, rest)) = input.split_first() {
        (TARGETS[usize::from(first) % TARGETS.len()].run)(rest);
    }
});
