//! Messages over a socket, for either end of a connection.

use std::any::Any;
use std::collections::VecDeque;
use std::io::{self, IoSlice};

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf};

use super::{Frame, ProtocolError};

/// A buffer that grew beyond this for one message is not used again, so it is freed with it.
const LARGEST_KEPT: usize = 1 << 20;

/// Any byte stream: TCP, TLS or a Unix socket.
pub trait Socket: AsyncRead + AsyncWrite + Send + Sync + Unpin + Any {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin + 'static> Socket for T {}

/// The two directions are fields, so that one `select!` can wait on both.
pub struct Connection {
    pub inbox: Inbox,
    pub outbox: Outbox,
}

impl Connection {
    /// Creates a connection that refuses incoming messages of more than `limit` bytes.
    pub fn new(socket: impl Socket, limit: usize) -> Self {
        let (reading, writing) = tokio::io::split(Box::new(socket) as Box<dyn Socket>);
        let inbox = Inbox {
            socket: reading,
            buffer: BytesMut::new(),
            read_size: Inbox::FIRST_READ,
            limit,
            outlasts_terminate: false,
        };
        let outbox = Outbox {
            socket: writing,
            queue: VecDeque::new(),
            buffer: BytesMut::new(),
            flushed: true,
        };
        Self { inbox, outbox }
    }

    /// Gives back the memory that holds no data.
    pub fn shrink(&mut self) {
        self.inbox.shrink();
        self.outbox.buffer = BytesMut::from(&self.outbox.buffer[..]);
        self.outbox.queue.shrink_to_fit();
    }
}

/// The receiving half of a [`Connection`].
pub struct Inbox {
    socket: ReadHalf<Box<dyn Socket>>,
    buffer: BytesMut,
    /// Grows while reads fill half of it, so memory follows the bytes that came and not a claimed length.
    read_size: usize,
    pub limit: usize,
    /// What came before a Terminate is to be finished, so [`Self::closed`] waits on.
    pub outlasts_terminate: bool,
}

impl Inbox {
    const FIRST_READ: usize = 1 << 10;
    const LARGEST_READ: usize = 512 << 10;

    /// Returns the next message. Cancel-safe. A closed connection is `UnexpectedEof`, and a
    /// [`ProtocolError`] is `InvalidData`.
    pub async fn next(&mut self) -> io::Result<Frame> {
        loop {
            if let Some(frame) = self.buffered()? {
                return Ok(frame);
            }
            self.fill().await?;
        }
    }

    /// Waits until the peer hangs up or says Terminate. Cancel-safe, and consumes nothing: with
    /// any other message waiting, it waits for ever.
    pub async fn closed(&mut self) -> io::Error {
        if self.buffer.is_empty()
            && let Err(error) = self.fill().await
        {
            return error;
        }
        match self.buffer.first() {
            Some(b'X') if !self.outlasts_terminate => io::ErrorKind::UnexpectedEof.into(),
            _ => std::future::pending().await,
        }
    }

    /// Reads to the end of the stream, and keeps nothing.
    pub async fn discard(&mut self) -> io::Result<()> {
        tokio::io::copy(&mut self.socket, &mut tokio::io::sink())
            .await
            .map(drop)
    }

    /// Returns the next message, if all of it has been read already.
    pub fn buffered(&mut self) -> Result<Option<Frame>, ProtocolError> {
        let frame = Frame::split(&mut self.buffer, self.limit)?;
        if frame
            .as_ref()
            .is_some_and(|it| it.body.len() > LARGEST_KEPT)
        {
            self.reallocate();
        }
        Ok(frame)
    }

    /// Gives back the memory that holds no data.
    pub fn shrink(&mut self) {
        self.reallocate();
        self.read_size = Self::FIRST_READ;
    }

    fn reallocate(&mut self) {
        self.buffer = BytesMut::from(&self.buffer[..]);
    }

    async fn fill(&mut self) -> io::Result<()> {
        // A frame keeps its whole allocation alive, so each is filled before the next is made. They
        // are all of one size unless a frame is larger, or else the heap would fragment.
        let (held, half) = (self.buffer.len(), self.read_size / 2);
        if self.buffer.capacity() - held <= self.read_size / 8 {
            self.buffer.reserve(self.read_size - held.min(half));
        }
        let read = self.socket.read_buf(&mut self.buffer).await?;
        if read == 0 {
            let cause = "the connection was closed";
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, cause));
        }
        if read >= half {
            self.read_size = (self.read_size * 2).min(Self::LARGEST_READ);
        }
        Ok(())
    }
}

/// The sending half of a [`Connection`]. Nothing is sent before [`Outbox::flush`].
pub struct Outbox {
    socket: WriteHalf<Box<dyn Socket>>,
    /// Goes out before `buffer`. No element is empty.
    queue: VecDeque<Bytes>,
    buffer: BytesMut,
    /// False while TLS may hold bytes that it accepted and has not sent.
    flushed: bool,
}

impl Outbox {
    /// Returns the buffer, to which only whole messages may be appended.
    pub fn buffer(&mut self) -> &mut BytesMut {
        &mut self.buffer
    }

    /// Appends bytes without copying them.
    pub fn push(&mut self, bytes: Bytes) {
        self.seal();
        if !bytes.is_empty() {
            self.queue.push_back(bytes);
        }
    }

    /// Returns how many bytes the socket has not taken yet.
    pub fn backlog(&self) -> usize {
        self.buffer.len() + self.queue.iter().map(Bytes::len).sum::<usize>()
    }

    /// Returns whether [`Outbox::flush`] has nothing to do.
    pub fn is_flushed(&self) -> bool {
        self.flushed && self.queue.is_empty() && self.buffer.is_empty()
    }

    /// Sends everything. Cancel-safe: the next call goes on where this one stopped.
    pub async fn flush(&mut self) -> io::Result<()> {
        while !self.is_flushed() {
            self.send_some().await?;
        }
        Ok(())
    }

    /// Does one step of [`Outbox::flush`], for callers that watch the peer's progress. Cancel-safe.
    pub async fn send_some(&mut self) -> io::Result<()> {
        self.seal();
        if self.queue.is_empty() {
            self.socket.flush().await?;
            self.flushed = true;
            return Ok(());
        }
        let mut slices = [IoSlice::new(&[]); 16];
        for (slice, bytes) in slices.iter_mut().zip(&self.queue) {
            *slice = IoSlice::new(bytes);
        }
        self.flushed = false;
        let mut written = self.socket.write_vectored(&slices).await?;
        if written == 0 {
            return Err(io::ErrorKind::WriteZero.into());
        }
        while let Some(front) = self.queue.front_mut() {
            if written < front.len() {
                front.advance(written);
                break;
            }
            written -= front.len();
            self.queue.pop_front();
        }
        Ok(())
    }

    /// Sends everything, and then the end of the stream.
    pub async fn close(&mut self) -> io::Result<()> {
        self.flush().await?;
        self.socket.shutdown().await
    }

    fn seal(&mut self) {
        if self.buffer.len() > LARGEST_KEPT {
            self.queue
                .push_back(std::mem::take(&mut self.buffer).freeze());
        } else if !self.buffer.is_empty() {
            self.queue.push_back(self.buffer.split().freeze());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use super::super::backend;
    use super::*;

    #[tokio::test]
    async fn frames_that_come_one_by_one_share_an_allocation() {
        let (mut near, far) = tokio::io::duplex(64);
        let mut far = Connection::new(far, 1000);
        let mut frames = Vec::new();
        for _ in 0..2 {
            near.write_all(b"d\0\0\0\x06ab").await.unwrap();
            frames.push(far.inbox.next().await.unwrap());
        }
        let [first, second] = [0, 1].map(|index| frames[index].body.as_ptr().addr());
        assert_eq!(second, first + 7);
    }

    #[tokio::test]
    async fn interrupted_reads_and_writes_lose_nothing() {
        let (near, far) = tokio::io::duplex(7);
        let (mut near, mut far) = (Connection::new(near, 0), Connection::new(far, 1000));
        near.outbox
            .buffer()
            .extend(b"d\0\0\0\x68".iter().chain(&[1; 100]));
        near.outbox.push(Bytes::from_static(b"d\0\0\0\x06ab"));
        backend::copy_done(near.outbox.buffer());

        let mut frames = Vec::new();
        while frames.len() < 3 {
            tokio::select! {
                biased;
                frame = far.inbox.next() => frames.push(frame.unwrap()),
                sent = near.outbox.flush(), if !near.outbox.is_flushed() => sent.unwrap(),
                () = ready(()) => tokio::task::yield_now().await,
            }
        }
        let frames: Vec<_> = frames.iter().map(|f| (f.tag, &f.body[..])).collect();
        assert_eq!(frames, [(b'd', &[1; 100][..]), (b'd', b"ab"), (b'c', b"")]);
    }
}
