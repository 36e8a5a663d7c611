//! What the console and the simulation's report have in common. Text goes in only through `maud`, which escapes it.
#![expect(clippy::cast_precision_loss, reason = "these numbers are for the eye")]

mod plot;

use jiff::Timestamp;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use weir_engine::breaker::record::State;
use weir_engine::time::Micros;

pub use self::plot::{Line, band, plot};

/// A colour with a meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Good,
    Doubtful,
    Bad,
    Plain,
}

impl Tone {
    pub fn class(self) -> &'static str {
        match self {
            Self::Good => "good",
            Self::Doubtful => "doubtful",
            Self::Bad => "bad",
            Self::Plain => "plain",
        }
    }

    pub fn of(state: State) -> Self {
        match state {
            State::Closed => Self::Good,
            State::HalfOpen => Self::Doubtful,
            State::Open => Self::Bad,
        }
    }
}

/// A whole page. It can load nothing but a script of its own server's.
pub fn document(title: &str, body: &Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="content-security-policy"
                    content="default-src 'none'; style-src 'unsafe-inline'; script-src 'self'; connect-src 'self'";
                title { (title) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body { (body) }
        }
    };
    page.into_string()
}

/// A large figure with its name.
pub fn tile(name: &str, figure: &str, tone: Tone) -> Markup {
    html! { div.tile { span { (name) } strong class=(tone.class()) { (figure) } } }
}

/// With commas, and with a decimal only for a small fraction.
pub fn number(value: f64) -> String {
    if value < 10.0 && (value - value.round()).abs() >= 0.05 {
        return format!("{value:.1}");
    }
    let digits = format!("{value:.0}");
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

pub fn count(value: u64) -> String {
    number(value as f64)
}

/// A share that is not nothing never reads as 0%.
pub fn percent(part: u64, whole: u64) -> String {
    match 100.0 * part as f64 / whole.max(1) as f64 {
        share if part > 0 && share < 0.01 => "<0.01%".into(),
        share => format!("{share:.2}%"),
    }
}

/// To the second, in UTC.
pub fn moment(time: Micros) -> String {
    Timestamp::from(time).strftime("%F %T").to_string()
}
