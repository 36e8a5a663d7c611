//! Sizes in flags.

use bytesize::ByteSize;

/// Parses a size such as `64Mi` or `1GB`, which must be within `min..=max` bytes.
pub fn parse_size(text: &str, min: u64, max: u64) -> Result<usize, String> {
    let size: ByteSize = text.parse().map_err(|_| "write a size such as 64Mi or 1Gi")?;
    let bytes = usize::try_from(size.as_u64()).ok().filter(|_| (min..=max).contains(&size.as_u64()));
    bytes.ok_or_else(|| format!("it must be from {} to {}", ByteSize(min), ByteSize(max)))
}
