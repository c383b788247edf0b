//! Adding WAL to the spool from the `pg_wal` of a server that can no longer send it.

use std::path::Path;

use anyhow::Result;
use bytes::Bytes;
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;

use super::{Spool, SpoolWriter};
use crate::store::{Archive, disk};
use crate::wal::{Lsn, Reader};

const BATCH: usize = 256 << 10;

impl Spool {
    /// Appends the whole records in `dir` that follow the spool's on its timeline. Nothing else may
    /// be writing to the spool.
    pub async fn import(&self, dir: &Path, stop: &CancellationToken) -> Result<()> {
        let head = self.head();
        let from = self.last_record_end(head.timeline, head.written).await?;
        let open = |at| Archive::new(vec![dir.to_owned()], self.cluster(), self.history(), at);
        let end =
            block_in_place(|| valid_end(open(from), Reader::at_record(self.cluster(), from)))?;
        let (mut wal, mut writer) = (open(head.written), SpoolWriter::start(self, stop.clone())?);
        while wal.position() < end {
            let mut buffer = vec![0; end.since(wal.position()).min(BATCH as u64) as usize];
            match block_in_place(|| wal.read(&mut buffer))? {
                0 => break,
                read => buffer.truncate(read),
            }
            writer.append(&mut Bytes::from(buffer)).await?;
        }
        writer.close().await
    }
}

/// A server's WAL ends as recovery finds it: at the first record that is not whole and valid.
fn valid_end(mut wal: Archive, mut records: Reader) -> disk::Result<Lsn> {
    let mut buffer = vec![0; BATCH];
    loop {
        let read = wal.read(&mut buffer)?;
        let mut input = &buffer[..read];
        loop {
            match records.next(&mut input) {
                Ok(Some(_)) => {}
                Ok(None) if read > 0 => break,
                Ok(None) | Err(_) => return Ok(records.end()),
            }
        }
    }
}
