//! Plots over time, as inline SVG that stretches to its box.

use jiff::Timestamp;
use maud::{Markup, html};
use weir_engine::time::Micros;

use crate::{Tone, number};

pub struct Line {
    pub name: &'static str,
    pub tone: Tone,
    /// At even steps.
    pub values: Vec<f64>,
}

/// Lines from zero up, with their highest value and `unit` as the scale. A line of zeros is left out.
pub fn plot(lines: &[Line], unit: &str, span: (Micros, Micros)) -> Markup {
    let top = lines.iter().flat_map(|line| &line.values).fold(0.0, |top: f64, &value| top.max(value));
    let shown: Vec<_> = lines.iter().filter(|line| line.values.iter().any(|&value| value > 0.0)).collect();
    let steps = lines.first().map_or(1, |line| line.values.len().max(1));
    let path = |line: &Line| {
        let heights = line.values.iter().map(|value| format!("V{:.1}h1", 100.0 - 96.0 * value / top));
        format!("M0 100{}V100", heights.collect::<String>())
    };
    html! {
        figure.plot {
            div.legend {
                span { "peak " (number(top)) (unit) }
                @for line in &shown { span class=(line.tone.class()) { "■ " (line.name) } }
            }
            svg viewBox={"0 0 " (steps) " 100"} preserveAspectRatio="none" role="img" aria-label="Over time" {
                @for line in &shown { path class=(line.tone.class()) d=(path(line)) {} }
            }
            (axis(span))
        }
    }
}

/// A strip with a colour for each stretch of time. Each of `changes` holds until the next, and has a name.
pub fn band(changes: &[(Micros, Tone, String)], (start, end): (Micros, Micros)) -> Markup {
    let place = |time: Micros| 1000.0 * (time.min(end) - start).0 as f64 / (end - start).0.max(1) as f64;
    let ends = changes.iter().skip(1).map(|(time, ..)| *time).chain([end]);
    html! {
        figure.band {
            svg viewBox="0 0 1000 10" preserveAspectRatio="none" role="img" aria-label="States over time" {
                @for ((from, tone, name), to) in changes.iter().zip(ends) {
                    rect class=(tone.class()) x=(format!("{:.1}", place(*from))) height="10"
                        width=(format!("{:.1}", (place(to) - place(*from)).max(1.0))) { title { (name) } }
                }
            }
            (axis((start, end)))
        }
    }
}

fn axis((start, end): (Micros, Micros)) -> Markup {
    let form = if end - start > Micros::DAY { "%b %d %R" } else { "%T" };
    let marks = [start, start + Micros((end - start).0 / 2), end];
    html! { div.axis { @for mark in marks { span { (Timestamp::from(mark).strftime(form)) } } } }
}
