//! Puts the lines of several logs in the order in which their requests began. Proxies write them as they end.

use std::io::{BufRead, Read};

use weir_engine::time::Micros;

use crate::log::Unreadable;
use crate::visit::{Reader, Visit};
use crate::{Error, Skipped};

const MAX_LINE_BYTES: u64 = 1 << 20;
/// A request that lasts longer than this may be replayed late.
const PATIENCE: Micros = Micros::from_secs(90);
/// When the waiting lines take this much, which is about a million usual ones, the older half goes ahead.
const MAX_WAITING_BYTES: usize = 160 << 20;
const MIN_BATCH: usize = 4096;

struct Log {
    name: String,
    input: Box<dyn BufRead>,
    line: u64,
    /// When its latest line was written.
    written: Micros,
}

#[derive(Default)]
pub(crate) struct Order {
    open: Vec<Log>,
    waiting: Vec<Visit>,
    waiting_bytes: usize,
    pub lines: u64,
    pub unreadable: Vec<Skipped>,
}

impl Order {
    pub fn new(logs: Vec<(String, Box<dyn BufRead>)>) -> Self {
        let open = logs.into_iter().map(|(name, input)| Log { name, input, line: 0, written: Micros::ZERO });
        Self { open: open.collect(), ..Self::default() }
    }

    /// The next visits that no later line is likely to come before.
    pub fn next_batch(&mut self, reader: &mut Reader) -> Result<Option<std::vec::Drain<'_, Visit>>, Error> {
        let (enough, mut bytes) = ((self.waiting.len() * 3 / 2).max(MIN_BATCH), Vec::new());
        while self.waiting.len() < enough
            && self.waiting_bytes < MAX_WAITING_BYTES
            && let Some(behind) = (0..self.open.len()).min_by_key(|&index| self.open[index].written)
        {
            self.read_line(behind, reader, &mut bytes)?;
        }
        self.waiting.sort_by_cached_key(|visit| visit.start);
        let safe = self.open.iter().map(|log| log.written - PATIENCE).min().unwrap_or(Micros::MAX);
        let mut ready = 0;
        while let Some(next) =
            self.waiting.get(ready).filter(|it| it.start <= safe || self.waiting_bytes > MAX_WAITING_BYTES / 2)
        {
            (ready, self.waiting_bytes) = (ready + 1, self.waiting_bytes - next.bytes());
        }
        Ok((!self.waiting.is_empty()).then(|| self.waiting.drain(..ready)))
    }

    fn read_line(&mut self, index: usize, reader: &mut Reader, bytes: &mut Vec<u8>) -> Result<(), Error> {
        let log = &mut self.open[index];
        let failed = |error| Error::Read(log.name.clone(), error);
        bytes.clear();
        let length = (&mut log.input).take(MAX_LINE_BYTES).read_until(b'\n', bytes).map_err(failed)?;
        log.line += 1;
        let read = match bytes.trim_ascii() {
            _ if length == 0 => {
                self.open.swap_remove(index);
                return Ok(());
            }
            _ if length as u64 == MAX_LINE_BYTES && !bytes.ends_with(b"\n") => {
                log.input.skip_until(b'\n').map_err(failed)?;
                Err(Unreadable::Long)
            }
            [] => return Ok(()),
            text => reader.read(text),
        };
        self.lines += 1;
        match read {
            Ok(visit) => {
                log.written = visit.start + visit.duration;
                self.waiting_bytes += visit.bytes();
                self.waiting.push(visit);
            }
            Err(cause) if let Some(known) = self.unreadable.iter_mut().find(|it| it.kind == cause) => known.lines += 1,
            Err(cause) => {
                let first = format!("{}:{}", log.name, log.line);
                self.unreadable.push(Skipped { kind: cause, cause: cause.to_string(), lines: 1, first });
            }
        }
        Ok(())
    }
}
