//! What the calls say.

use prost::encoding::{WireType, encode_key, encode_varint};
use weir_engine::wire::{self, entry};

/// By default, descriptor d has the one entry k<d>, with a random value.
#[derive(clap::Args)]
pub struct Shape {
    #[arg(long, default_value = "bench")]
    domain: String,
    /// How many distinct values there are.
    #[arg(long, default_value = "100000", value_parser = clap::value_parser!(u64).range(1..))]
    keys: u64,
    /// How a value is picked.
    #[arg(long, default_value = "even")]
    pick: Pick,
    /// Descriptors in each call.
    #[arg(long, default_value = "1")]
    descriptors: usize,
    /// Send checks for this target, such as shop/Service/cart, as Weir's own config does. The value is the header `key`.
    #[arg(long)]
    target: Vec<String>,
    /// An entry to put first, as KEY=VALUE. In the value, {} stands for a random number below --rules.
    #[arg(long)]
    entry: Vec<String>,
    #[arg(long, default_value = "1", value_parser = clap::value_parser!(u64).range(1..))]
    rules: u64,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Pick {
    Even,
    /// By Zipf's law: the nth key gets 1/n of the first one's calls.
    Skewed,
    InTurn,
}

/// A field of bytes, whose length is known only once `fill` has written them.
fn field(tag: u32, out: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>)) {
    encode_key(tag, WireType::LengthDelimited, out);
    let start = out.len();
    fill(out);
    let end = out.len();
    encode_varint((end - start) as u64, out);
    let length_bytes = out.len() - end;
    out[start..].rotate_right(length_bytes);
}

fn pair(out: &mut Vec<u8>, key: &[&str], value: &[&str]) {
    field(1, out, |out| {
        for (tag, parts) in [(1, key), (2, value)] {
            field(tag, out, |out| parts.iter().for_each(|part| out.extend_from_slice(part.as_bytes())));
        }
    });
}

impl Shape {
    #[expect(clippy::cast_precision_loss, clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "random")]
    fn key(&self, number: u64) -> u64 {
        match self.pick {
            Pick::Even => rand::random_range(0..self.keys),
            Pick::Skewed => (self.keys as f64).powf(rand::random()) as u64,
            Pick::InTurn => number % self.keys,
        }
    }

    /// Appends a `RateLimitRequest`. Building the generated type would cost more than the server's answer does.
    pub fn write(&self, number: u64, out: &mut Vec<u8>) {
        let (is_check, [mut a, mut b]) = (!self.target.is_empty(), [itoa::Buffer::new(); 2]);
        field(1, out, |out| out.extend(if is_check { wire::CHECK_DOMAIN } else { &self.domain }.as_bytes()));
        for index in 0..self.descriptors {
            field(2, out, |out| {
                for (key, value) in self.entry.iter().filter_map(|entry| entry.split_once('=')) {
                    match value.split_once("{}") {
                        Some((head, tail)) => {
                            pair(out, &[key], &[head, a.format(rand::random_range(0..self.rules)), tail]);
                        }
                        None => pair(out, &[key], &[value]),
                    }
                }
                self.target.iter().for_each(|target| pair(out, &[entry::TARGET], &[target]));
                let key = if is_check { [entry::HEADER, "key"] } else { ["k", a.format(index)] };
                pair(out, &key, &["u", b.format(self.key(number))]);
            });
        }
    }
}
