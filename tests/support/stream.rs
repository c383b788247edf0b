//! A replication stream, physical or logical.

use std::time::{Duration, Instant};

use bytes::{Buf, BufMut, Bytes};

use super::client::expect;
use super::{Client, Error, Lsn, Rows, TIMEOUT};

/// How long the server may be silent before it is asked where it stands.
const NUDGE: Duration = Duration::from_millis(25);

/// What a server sends while it streams.
#[derive(Clone, Debug, PartialEq)]
pub enum Frame {
    /// XLogData.
    Data {
        lsn: Lsn,
        data: Bytes,
    },
    Keepalive {
        lsn: Lsn,
        reply_requested: bool,
    },
    /// CopyDone.
    Done,
}

/// A connection after `START_REPLICATION`. It confirms only what it is told to.
#[derive(Debug)]
pub struct Stream {
    pub client: Client,
    confirmed: Lsn,
}

impl Stream {
    pub(super) fn new(client: Client) -> Self {
        let confirmed = Lsn(0);
        Self { client, confirmed }
    }

    /// The next frame. A silent server is asked for a keepalive.
    #[track_caller]
    pub fn frame(&mut self) -> Frame {
        expect("streaming", self.try_frame())
    }

    pub fn try_frame(&mut self) -> Result<Frame, Error> {
        let mut silent_since = None;
        loop {
            if let Some(frame) = self.frame_within(NUDGE)? {
                return Ok(frame);
            }
            let silence = silent_since.get_or_insert_with(Instant::now).elapsed();
            assert!(silence < TIMEOUT, "timed out waiting for a keepalive");
            // If the server has gone, the next read tells why.
            let _ = self.send_status(true);
        }
    }

    /// The next frame that the server sends unasked, if one comes in time.
    pub fn frame_within(&mut self, patience: Duration) -> Result<Option<Frame>, Error> {
        let Some((tag, mut body)) = self.client.receive_within(patience)? else {
            return Ok(None);
        };
        Ok(Some(match (tag, body.try_get_u8()) {
            (b'd', Ok(b'w')) => {
                let lsn = Lsn(body.get_u64());
                let (_wal_end, _clock) = (body.get_u64(), body.get_u64());
                Frame::Data { lsn, data: body }
            }
            (b'd', Ok(b'k')) => {
                let (lsn, _clock) = (Lsn(body.get_u64()), body.get_u64());
                let reply_requested = body.get_u8() != 0;
                if reply_requested {
                    self.send_status(false)?;
                }
                Frame::Keepalive {
                    lsn,
                    reply_requested,
                }
            }
            (b'c', _) => Frame::Done,
            (b'E', Ok(first)) => return Err(Error::parse(&[&[first], &body[..]].concat())),
            _ => panic!("unexpected message {} in a stream", tag as char),
        }))
    }

    /// The LSN and bytes of the next XLogData.
    #[track_caller]
    pub fn data(&mut self) -> (Lsn, Bytes) {
        expect("streaming", self.try_data())
    }

    pub fn try_data(&mut self) -> Result<(Lsn, Bytes), Error> {
        let started = Instant::now();
        loop {
            match self.try_frame()? {
                Frame::Data { lsn, data } => return Ok((lsn, data)),
                Frame::Keepalive { .. } => {
                    assert!(started.elapsed() < TIMEOUT, "timed out waiting for data");
                }
                Frame::Done => panic!("the server ended the stream"),
            }
        }
    }

    /// Skips data until the error that must come.
    pub fn error(mut self) -> Error {
        loop {
            if let Err(error) = self.try_data() {
                return error;
            }
        }
    }

    /// Reports `lsn` as written, flushed and applied.
    #[track_caller]
    pub fn confirm(&mut self, lsn: Lsn) {
        expect("confirming", self.try_confirm(lsn));
    }

    pub fn try_confirm(&mut self, lsn: Lsn) -> Result<(), Error> {
        self.confirmed = lsn;
        self.send_status(false)
    }

    /// Ends the stream in good order, so that the slot is free and has seen every confirmation.
    /// Returns the connection and what the server answered.
    #[track_caller]
    pub fn finish(mut self) -> (Client, Rows) {
        expect("ending a stream", self.client.send(b'c', &[]));
        let mut result = expect("ending a stream", self.client.results());
        if result.columns.is_empty() {
            result.rows.clear();
        }
        (self.client, result)
    }

    fn send_status(&mut self, reply_requested: bool) -> Result<(), Error> {
        let mut status = vec![b'r'];
        for _position in ["written", "flushed", "applied"] {
            status.put_u64(self.confirmed.0);
        }
        status.put_u64(0);
        status.put_u8(reply_requested.into());
        self.client.send(b'd', &status)
    }
}
