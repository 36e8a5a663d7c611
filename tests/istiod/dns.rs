//! Answers every name as cluster DNS answers a headless Service's: with one address for each replica.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;
use tokio::net::UdpSocket;
use tokio::sync::watch;

const HEADER_BYTES: usize = 12;

/// It serves until the test ends.
pub async fn start(replicas: watch::Receiver<Vec<Ipv4Addr>>) -> Result<SocketAddr> {
    let socket = UdpSocket::bind("127.0.0.1:0").await?;
    let address = socket.local_addr()?;
    tokio::spawn(async move {
        let mut query = [0; 1500];
        while let Ok((_, asker)) = socket.recv_from(&mut query).await {
            let reply = answer(&query, &replicas.borrow());
            _ = socket.send_to(&reply, asker).await;
        }
    });
    Ok(address)
}

fn answer(query: &[u8], replicas: &[Ipv4Addr]) -> Vec<u8> {
    // The name ends in a zero, and its type and class follow.
    let end = HEADER_BYTES + query[HEADER_BYTES..].iter().position(|&byte| byte == 0).unwrap() + 5;
    let records = if query[end - 3] == 1 { replicas } else { &[] };
    let counts = [0, 1, 0, records.len().try_into().unwrap(), 0, 0, 0, 0];
    let mut reply = [&query[..2], &[0x85, 0x80], &counts, &query[HEADER_BYTES..end]].concat();
    for address in records {
        // The name in the question, type A, class IN, no time to live, and four bytes.
        reply.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4].into_iter().chain(address.octets()));
    }
    reply
}
