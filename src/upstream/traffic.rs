//! Counting the bytes that cross the network.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio_util::io::{InspectReader, InspectWriter};

use crate::wire::Socket;

/// A shared count of the bytes on sockets, as they travel: compressed and encrypted if they are.
#[derive(Clone, Debug, Default)]
pub struct Traffic(Arc<Counts>);

#[derive(Debug, Default)]
struct Counts {
    received: AtomicU64,
    sent: AtomicU64,
    wal: AtomicU64,
}

impl Traffic {
    pub fn received(&self) -> u64 {
        self.0.received.load(Ordering::Relaxed)
    }

    pub fn sent(&self) -> u64 {
        self.0.sent.load(Ordering::Relaxed)
    }

    /// Returns how much WAL the live stream has brought in those bytes.
    pub fn wal(&self) -> u64 {
        self.0.wal.load(Ordering::Relaxed)
    }

    pub(super) fn count_wal(&self, bytes: usize) {
        add(&self.0.wal, bytes);
    }

    pub(super) fn count(&self, socket: impl Socket) -> Box<dyn Socket> {
        let (writing, reading) = (self.0.clone(), self.0.clone());
        let socket = InspectWriter::new(socket, move |it: &[u8]| add(&writing.sent, it.len()));
        let count = move |it: &[u8]| add(&reading.received, it.len());
        Box::new(InspectReader::new(socket, count))
    }
}

fn add(total: &AtomicU64, bytes: usize) {
    total.fetch_add(bytes as u64, Ordering::Relaxed);
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;

    #[tokio::test]
    async fn all_sockets_add_to_one_count() {
        let traffic = Traffic::default();
        for _ in 0..2 {
            let (near, mut far) = duplex(4);
            let mut near = traffic.clone().count(near);
            assert_eq!(near.write(b"docket").await.unwrap(), 4);
            far.write_all(b"no.").await.unwrap();
            near.read_exact(&mut [0; 3]).await.unwrap();
        }
        assert_eq!((traffic.sent(), traffic.received()), (8, 6));
    }
}
