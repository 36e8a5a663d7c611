//! How results are printed: for people, or for scripts.

use std::io::{self, Write};

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use serde::Serialize;
use tabwriter::TabWriter;
use weir_engine::time::Micros;

#[derive(clap::Args)]
pub struct Output {
    /// The form of the result.
    #[arg(long = "output", short = 'o', env = "WEIR_OUTPUT", default_value = "text")]
    format: Format,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    Yaml,
}

impl Output {
    pub fn is_text(&self) -> bool {
        self.format == Format::Text
    }

    /// `text` gives lines. Tabs in neighbouring lines become columns.
    pub fn print(&self, data: &impl Serialize, text: impl FnOnce() -> Vec<String>) -> Result<()> {
        let mut out = io::stdout().lock();
        match self.format {
            Format::Json => writeln!(out, "{}", serde_json::to_string_pretty(data)?)?,
            // By way of JSON, so that both have the same shape.
            Format::Yaml => write!(out, "{}", serde_yaml::to_string(&serde_json::to_value(data)?)?)?,
            Format::Text => {
                let mut table = TabWriter::new(out).padding(3);
                for line in text() {
                    // Much of this is other people's text, and must not drive the terminal.
                    let line = line.replace(|it: char| it.is_control() && it != '\t', " ");
                    writeln!(table, "{}", line.trim_end())?;
                }
                table.flush()?;
            }
        }
        Ok(())
    }
}

/// One YAML document. This writer quotes the likes of `yes` and `on`, which kubectl would take for flags.
pub fn for_kubectl(object: &impl Serialize) -> Result<String> {
    Ok(format!("---\n{}", serde_saphyr::to_string(object)?))
}

/// To about two units, as kubectl gives ages.
pub fn roughly(length: Micros) -> String {
    let steps = [(Micros::DAY, Micros::HOUR), (Micros::HOUR, Micros::MINUTE), (Micros::SECOND, Micros::SECOND)];
    let step = steps.into_iter().find(|(least, _)| length >= *least).map_or(1000, |(_, step)| step.0);
    Micros(length.0 / step * step).to_string()
}

/// In whole seconds, and zero if `to` comes first.
pub fn between(from: Timestamp, to: Timestamp) -> String {
    roughly(Micros::from_secs((to.as_second() - from.as_second()).try_into().unwrap_or_default()))
}

pub fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}
