//! Just enough of an HTTP/2 client. A whole one costs more than the server does, and would measure itself.

use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytes::{Buf, BytesMut};
use foldhash::HashMap;
use mio::net::TcpStream;

const HEAD_BYTES: usize = 9;
/// Frame types.
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RESET: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const WINDOW_UPDATE: u8 = 8;
/// Flags. On a ping or on settings, the first is the acknowledgement.
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;
const WINDOW_STEP: u32 = 1 << 29;

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Allowed,
    Refused,
    Failed,
}

pub struct Link {
    pub socket: TcpStream,
    out: BytesMut,
    unread: Vec<u8>,
    message: Vec<u8>,
    /// The first call's headers fill the server's table, and the later ones' point into it.
    headers: [Vec<u8>; 2],
    next_stream: u32,
    calls: HashMap<u32, (Instant, Ending)>,
    received: usize,
}

fn frame(out: &mut BytesMut, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
    out.extend_from_slice(&(payload.len() as u64).to_be_bytes()[5..]);
    out.extend_from_slice(&[kind, flags]);
    out.extend_from_slice(&stream.to_be_bytes());
    out.extend_from_slice(payload);
}

fn headers(deadline: Option<u64>) -> [Vec<u8>; 2] {
    let timeout = deadline.map(|millis| format!("{millis}m"));
    let fixed = [
        (":path", "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit"),
        (":authority", "weir"),
        ("content-type", "application/grpc"),
        ("te", "trailers"),
    ];
    let fields: Vec<_> = fixed.into_iter().chain(timeout.as_deref().map(|text| ("grpc-timeout", text))).collect();
    // POST and http are in the static table, and the dynamic one starts at 62 with the newest.
    let (mut first, mut later) = (vec![0x83, 0x86], vec![0x83, 0x86]);
    for (name, value) in &fields {
        first.push(0x40);
        for text in [name, value] {
            first.extend(text.len().to_le_bytes()[..1].iter().chain(text.as_bytes()));
        }
    }
    later.extend((62..).take(fields.len()).map(|index: u8| 0x80 | index).collect::<Vec<_>>().iter().rev());
    [first, later]
}

impl Link {
    /// It does not wait for the server's window to open: TCP is what holds it back.
    pub fn open(address: SocketAddr, deadline: Option<u64>) -> io::Result<Self> {
        let mut socket = std::net::TcpStream::connect(address)?;
        socket.set_nodelay(true)?;
        let mut out = BytesMut::from("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n");
        frame(&mut out, SETTINGS, 0, 0, &[]);
        frame(&mut out, WINDOW_UPDATE, 0, 0, &(2 * WINDOW_STEP).to_be_bytes());
        socket.write_all(&out.split())?;
        socket.set_nonblocking(true)?;
        let (socket, (unread, message, calls)) = (TcpStream::from_std(socket), Default::default());
        Ok(Self { socket, out, unread, message, headers: headers(deadline), next_stream: 1, calls, received: 0 })
    }

    pub fn under_way(&self) -> usize {
        self.calls.len()
    }

    pub fn unsent(&self) -> usize {
        self.out.len()
    }

    pub fn call(&mut self, due: Instant, write: impl FnOnce(&mut Vec<u8>)) {
        self.message.clear();
        self.message.extend([0; 5]);
        write(&mut self.message);
        let length = (self.message.len() as u64 - 5).to_be_bytes();
        self.message[1..5].copy_from_slice(&length[4..]);
        let stream = self.next_stream;
        frame(&mut self.out, HEADERS, END_HEADERS, stream, &self.headers[usize::from(stream > 1)]);
        frame(&mut self.out, DATA, END_STREAM, stream, &self.message);
        self.calls.insert(stream, (due, Ending::Failed));
        self.next_stream += 2;
    }

    /// A connection that has failed shows that when it is next read.
    pub fn flush(&mut self) {
        while !self.out.is_empty()
            && let Ok(written) = self.socket.write(&self.out)
        {
            self.out.advance(written);
        }
    }

    pub fn read(&mut self, buffer: &mut [u8], mut ended: impl FnMut(Duration, Ending)) -> io::Result<()> {
        loop {
            let length = match self.socket.read(buffer) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                read => read?,
            };
            let (mut bytes, now) = (std::mem::take(&mut self.unread), Instant::now());
            bytes.extend_from_slice(&buffer[..length]);
            let mut rest = bytes.as_slice();
            while let Some((&[high, middle, low, kind, flags, stream @ ..], after)) =
                rest.split_first_chunk::<HEAD_BYTES>()
                && let Some((payload, after)) =
                    after.split_at_checked(u32::from_be_bytes([0, high, middle, low]) as usize)
            {
                if let Some((due, ending)) = self.take(kind, flags, u32::from_be_bytes(stream), payload) {
                    ended(now - due, ending);
                }
                rest = after;
            }
            bytes.drain(..bytes.len() - rest.len());
            self.unread = bytes;
            if length < buffer.len() {
                return Ok(());
            }
        }
    }

    /// Returns the call that this frame ends, if any.
    fn take(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Option<(Instant, Ending)> {
        match (kind, flags & END_STREAM) {
            (SETTINGS, 0) => frame(&mut self.out, SETTINGS, END_STREAM, 0, &[]),
            (PING, 0) => frame(&mut self.out, PING, END_STREAM, 0, payload),
            (DATA, _) => {
                self.received += payload.len();
                if let Some(rest) = self.received.checked_sub(WINDOW_STEP as usize) {
                    self.received = rest;
                    frame(&mut self.out, WINDOW_UPDATE, 0, 0, &WINDOW_STEP.to_be_bytes());
                }
                // After gRPC's five bytes comes the first field, which is the overall code.
                match payload.get(5..7) {
                    Some([8, 1]) => self.calls.get_mut(&stream)?.1 = Ending::Allowed,
                    Some([8, 2]) => self.calls.get_mut(&stream)?.1 = Ending::Refused,
                    _ => {}
                }
            }
            (HEADERS, END_STREAM) | (RESET, _) => return self.calls.remove(&stream),
            _ => {}
        }
        None
    }
}
