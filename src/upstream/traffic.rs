//! Counting the bytes that cross the network.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio_util::io::{InspectReader, InspectWriter};

use crate::wire::Socket;

/// A shared count of the bytes on sockets, as they travel: compressed and encrypted if they are.
#[derive(Clone, Debug, Default)]
pub struct Traffic {
    received: Arc<AtomicU64>,
    sent: Arc<AtomicU64>,
}

impl Traffic {
    pub fn received(&self) -> u64 {
        self.received.load(Ordering::Relaxed)
    }

    pub fn sent(&self) -> u64 {
        self.sent.load(Ordering::Relaxed)
    }

    pub(super) fn count(&self, socket: impl Socket) -> Box<dyn Socket> {
        let add_to = |total: Arc<AtomicU64>| {
            move |bytes: &[u8]| _ = total.fetch_add(bytes.len() as u64, Ordering::Relaxed)
        };
        let socket = InspectWriter::new(socket, add_to(self.sent.clone()));
        Box::new(InspectReader::new(socket, add_to(self.received.clone())))
    }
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
