//! The text of what an answer gives a proxy to bring back in its report: a lease, a ticket or a bill.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A report may reach a replica of another release. Fields go by position, so any change to them needs a new version.
const VERSION: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a lease, a ticket or a bill is not one that Weir issued")]
pub struct Malformed;

pub trait Receipt: Serialize + DeserializeOwned {
    /// It has no dot, so that dots can separate several.
    fn encode(&self) -> String {
        // Writing numbers to memory cannot fail.
        URL_SAFE_NO_PAD.encode(postcard::to_vec(&(VERSION, self)).unwrap_or_default())
    }

    fn decode(text: &[u8]) -> Result<Self, Malformed> {
        let bytes = URL_SAFE_NO_PAD.decode(text).map_err(|_| Malformed)?;
        let Ok((VERSION, receipt)) = postcard::from_bytes_exact(&bytes) else { return Err(Malformed) };
        Ok(receipt)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bill::Bill;
    use crate::breaker::ticket::Ticket;
    use crate::digest::CounterId;
    use crate::lease::{Lease, Slot};
    use crate::time::Micros;

    fn is_written<T: Receipt + PartialEq>(receipt: T, bytes: &[u8]) -> bool {
        let text = URL_SAFE_NO_PAD.encode(bytes);
        let mut others = [&bytes[..bytes.len() - 1], &[bytes, &[0]].concat(), &[&[2], &bytes[1..]].concat()]
            .map(|it| URL_SAFE_NO_PAD.encode(it))
            .into_iter();
        receipt.encode() == text
            && T::decode(text.as_bytes()) == Ok(receipt)
            && others.all(|it| T::decode(it.as_bytes()).is_err())
    }

    #[test]
    fn version_1_keeps_its_layout_and_nothing_shorter_longer_or_later_is_read() {
        let slots = [Slot { counter: CounterId(4), until: Micros(5), limit: 6 }].into();
        assert!(is_written(Lease { tag: 2, issuer: 3, is_shared: false, slots }, &[1, 2, 3, 0, 1, 4, 5, 6]));
        let (issued, deadline) = (Micros(3), Micros(4));
        let ticket = Ticket { breaker: 2, issued, deadline, issuer: 5, weight: 6, watched: 7, is_probe: true };
        assert!(is_written(ticket, &[1, 2, 3, 4, 5, 6, 7, 1]));
        let bill = Bill { limit_id: 2, counter: CounterId(3), reserved: 4, capacity: 5, until: Micros(6), tag: 7 };
        assert!(is_written(bill, &[1, 2, 3, 4, 5, 6, 7]));
    }
}
