//! A TCP forwarder that counts bytes.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;

/// Forwards a loopback port to another, and counts the bytes in both directions.
pub struct Meter {
    /// Where clients connect.
    pub port: u16,
    bytes: Arc<AtomicU64>,
}

impl Meter {
    /// Forwards to `target` for as long as `runtime` lives.
    pub fn new(runtime: &Runtime, target: u16) -> io::Result<Self> {
        let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))?;
        let meter = Self {
            port: listener.local_addr()?.port(),
            bytes: Arc::default(),
        };
        let bytes = Arc::clone(&meter.bytes);
        runtime.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(forward(client, target, Arc::clone(&bytes)));
            }
        });
        Ok(meter)
    }

    /// Returns the bytes that have passed since the last call.
    pub fn take(&self) -> u64 {
        self.bytes.swap(0, Ordering::Relaxed)
    }
}

async fn forward(mut client: TcpStream, target: u16, bytes: Arc<AtomicU64>) -> io::Result<()> {
    let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, target)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    tokio::try_join!(
        copy(from_client, to_server, &bytes),
        copy(from_server, to_client, &bytes)
    )?;
    Ok(())
}

async fn copy(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>, bytes: &AtomicU64) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(1 << 16);
    while from.read_buf(&mut buffer).await? > 0 {
        bytes.fetch_add(buffer.len() as u64, Ordering::Relaxed);
        to.write_all(&buffer).await?;
        buffer.clear();
    }
    to.shutdown().await
}
