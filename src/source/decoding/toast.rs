//! Filling the TOAST store from the standby, and reporting on it.
//!
//! Decoding waits for a fill, and so every row has its values. It does not wait for a standby that
//! is away: updates then go on with what the store has, and a fault tells of the rest.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use tokio::time::timeout;
use tracing::info;

use super::{Decoding, TICK};
use crate::alerts::AlertKind;
use crate::backoff::Backoff;
use crate::catalog::{RELSEG_SIZE, segment_path};
use crate::decode::{Decoder, FileSource, Miss, PAGES_PER_READ, ToastFill};
use crate::source::file_server::FileServer;
use crate::store::disk;
use crate::store::{Follow, Spill, SpoolReader};
use crate::wal::headers::BlockNumber;
use crate::wal::{Lsn, PAGE_SIZE, RelFile, Timeline};

const READ_SIZE: usize = PAGES_PER_READ as usize * PAGE_SIZE;
/// How long the standby may take to connect, and then to catch up with the decoder.
const PATIENCE: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const SLOWEST_RETRY: Duration = Duration::from_secs(30);
/// After a failure, decoding goes on for at least this many times as long as that took.
const REST_FACTOR: u32 = 10;
/// A restart reads at most this much again, beyond the table that it was in.
const CHECKPOINT_DISTANCE: u64 = 256 << 20;
const NO_ROOM: &str =
    "the disk has no room for them; enlarge it, or leave tables out of toast_tables";

/// How the TOAST store stands.
#[derive(Clone, Default)]
pub struct ToastStatus {
    /// As of the last checkpoint.
    pub values: usize,
    pub unfilled_tables: usize,
    pub filling: Option<Filling>,
}

#[derive(Clone, Copy)]
pub struct Filling {
    /// The spool must keep the WAL from here on.
    pub redo: Lsn,
    pub bytes: u64,
    /// The reads that are done, and that there are in all.
    done: u64,
    total: u64,
}

impl Filling {
    pub fn percent(self) -> u64 {
        (100 * self.done / self.total.max(1)).min(99)
    }
}

/// The owner of a decoder, which a long fill asks to save its progress.
pub trait DecoderOwner {
    fn decoder(&mut self) -> &mut Decoder;

    fn checkpoint(&mut self) -> Result<()>;
}

/// Before the stream starts, there are no checkpoints.
impl DecoderOwner for Decoder {
    fn decoder(&mut self) -> &mut Decoder {
        self
    }

    fn checkpoint(&mut self) -> Result<()> {
        Ok(())
    }
}

/// Decides when to try a fill.
pub struct Filler<'a> {
    source: &'a Decoding,
    /// When to try unasked, if any table may want it.
    due: Option<Instant>,
    backoff: Backoff,
    /// Before this time, and up to this position, no record makes it try.
    rested: (Instant, Lsn),
}

impl<'a> Filler<'a> {
    pub fn new(source: &'a Decoding) -> Self {
        Self {
            source,
            due: Some(Instant::now()),
            backoff: Backoff::new(FIRST_RETRY, SLOWEST_RETRY),
            rested: (Instant::now(), Lsn::ZERO),
        }
    }

    /// Comes before each batch of WAL, and makes a fill if one is due.
    pub fn prepare(&mut self, owner: &mut impl DecoderOwner, timeline: Timeline) -> Result<()> {
        let decoder = owner.decoder();
        if !decoder.state().toast().is_on() {
            return Ok(());
        }
        decoder.set_toast_full(!self.source.has_room_for_toast());
        if self.source.standby.is_none() {
            return Ok(());
        }
        let now = Instant::now();
        decoder.await_fills(now >= self.rested.0 && decoder.state().position() > self.rested.1);
        match self.due.take_if(|due| *due <= now) {
            Some(_) => self.attempt(owner, timeline).map(drop),
            None => Ok(()),
        }
    }

    /// Answers a [`crate::decode::DecodeError::Unfilled`], so that the record can be decoded next.
    pub fn unblock(&mut self, owner: &mut impl DecoderOwner, timeline: Timeline) -> Result<()> {
        if !self.attempt(owner, timeline)? {
            self.rested.1 = owner.decoder().state().position();
        }
        Ok(())
    }

    /// Returns whether it succeeded. Only waltee's own disk, or a stop, makes it fail.
    fn attempt(&mut self, owner: &mut impl DecoderOwner, timeline: Timeline) -> Result<bool> {
        let (source, started) = (self.source, Instant::now());
        let followed = source.spool.head().timeline;
        let mut outcome = source.fill(owner, timeline);
        let is_standby_fault = |cause: &anyhow::Error| !cause.is::<disk::Error>();
        if outcome.as_ref().is_err_and(is_standby_fault) && source.spool.head().timeline != followed
        {
            source.remove_toast_pages()?;
            outcome = source.fill(owner, timeline);
        }
        source.toast.send_modify(|it| it.filling = None);
        source.remove_toast_pages()?;
        owner.decoder().await_fills(outcome.is_ok());
        let alert = match outcome {
            Err(cause) if cause.is::<disk::Error>() || source.stop.is_cancelled() => {
                return Err(cause);
            }
            Err(cause) => {
                let (now, rest) = (
                    Instant::now(),
                    (started.elapsed() * REST_FACTOR).min(SLOWEST_RETRY),
                );
                (self.rested.0, self.due) =
                    (now + rest, Some(now + rest.max(self.backoff.next_pause())));
                Some(format!(
                    "older TOAST values cannot be read from the standby: {cause:#}; until that is mended, an update that leaves one alone has it marked as unchanged"
                ))
            }
            Ok(()) => {
                self.backoff.reset();
                None
            }
        };
        let succeeded = alert.is_none();
        source
            .alerts
            .set(AlertKind::ToastUnfilled, Vec::from_iter(alert));
        Ok(succeeded)
    }
}

impl Decoding {
    /// Publishes the store's counts.
    pub(super) fn report_toast(&self, decoder: &Decoder) {
        let toast = decoder.state().toast();
        self.toast.send_modify(|status| {
            (status.values, status.unfilled_tables) =
                (toast.value_count(), toast.unfilled().count());
        });
    }

    /// Raises a fault for each table with a retained update that lacks a value.
    pub(super) fn report_misses(&self, decoder: &mut Decoder) {
        decoder.forget_misses_before(self.log.start().unwrap_or_default());
        let describe = |(table, miss): (&String, &Miss)| {
            let why = match (miss.was_filled, &self.standby) {
                (true, _) => "the standby no longer had them when its files were read",
                (false, Some(_)) => "they could not be read from the standby's files then",
                (false, None) => {
                    "they are older than the setting or the disk had no room for them, and the source has no standby to read them from; set standby"
                }
            };
            let what = miss.describe(table);
            format!("{what}: {why}; a reader that needs them must take those rows from the source")
        };
        let misses = decoder.state().toast().misses().iter();
        self.alerts
            .set(AlertKind::ToastMissing, misses.map(describe).collect());
    }

    pub(super) fn remove_toast_pages(&self) -> disk::Result<()> {
        disk::remove_tree(&self.dir.toast_pages())
    }

    /// The store cannot be trimmed, so it must leave room for the WAL and the changes, which can.
    fn has_room_for_toast(&self) -> bool {
        let space = self.headroom.adjust();
        let logs = || self.spool.size_from(Lsn::ZERO) + self.log.size_from(Lsn::ZERO);
        !space.is_low() || space.room().saturating_add(logs()) >= space.ample()
    }

    fn fill(&self, owner: &mut impl DecoderOwner, timeline: Timeline) -> Result<()> {
        if owner.decoder().state().toast().unfilled().next().is_none() {
            return Ok(());
        }
        ensure!(self.has_room_for_toast(), NO_ROOM);
        // A fill may take long, so receiving does not wait for the decoder meanwhile.
        self.headroom.set_decoded(None);
        let (mut files, redo) = self.open_standby(owner.decoder(), timeline)?;
        let scratch = Spill::open(self.dir.toast_pages(), &self.stop)?;
        let (mut fill, mut saved) = (ToastFill::new(owner.decoder(), redo, scratch), 0);
        while fill.next_table(owner.decoder(), &mut files)? {
            if files.bytes >= saved + CHECKPOINT_DISTANCE {
                saved = files.bytes;
                owner.checkpoint()?;
            }
        }
        owner.checkpoint()?;
        info!(
            "read the TOAST tables from the standby: {}",
            ByteSize(files.bytes)
        );
        Ok(())
    }

    fn open_standby(
        &self,
        decoder: &Decoder,
        timeline: Timeline,
    ) -> Result<(StandbyFiles<'_>, Lsn)> {
        let (state, major) = (decoder.state(), self.spool.cluster().major);
        // The standby's pages go on along the newest timeline.
        let (newest, fork) = (self.spool.head().timeline, self.spool.fork_from(timeline));
        ensure!(
            timeline == newest || fork.is_some_and(|it| it >= state.position()),
            "a failover has taken back the WAL that is being decoded"
        );
        let open = async {
            let standby = self.standby.as_ref().context("there is none")?;
            let opened = timeout(PATIENCE, FileServer::open(standby, &self.spool)).await;
            let (server, control) = opened.context("it does not answer")??;
            let path = |file| segment_path(major, control.catalog_version, file, 0);
            let paths: Vec<_> = state.toast().unfilled().map(path).collect();
            // A database that was copied has no pages in the WAL, so the standby should have it.
            let (started, mut backoff) = (Instant::now(), Backoff::new(TICK / 20, TICK));
            let is_behind = loop {
                let is_behind = server.replayed().await? + 7 < state.position();
                if !is_behind || started.elapsed() >= PATIENCE {
                    break is_behind;
                }
                backoff.wait().await;
            };
            let parts = server.count_parts(&paths, READ_SIZE, RELSEG_SIZE / PAGES_PER_READ);
            let filling = Filling {
                redo: control.redo.min(state.redo()),
                bytes: 0,
                done: 0,
                total: parts.await?,
            };
            self.toast.send_modify(|it| it.filling = Some(filling));
            self.primary.backfill(filling.redo).await.context(
                "that takes the WAL since its last restartpoint, which CHECKPOINT on the primary and then on the standby moves on",
            )?;
            let files = StandbyFiles {
                source: self,
                server,
                catalog_version: control.catalog_version,
                is_behind,
                wal: self.spool.reader(newest, filling.redo, Follow::Flushed),
                timeline: newest,
                bytes: 0,
            };
            Ok((files, filling.redo))
        };
        self.block_on(open).context("stopped")?
    }
}

struct StandbyFiles<'a> {
    source: &'a Decoding,
    server: FileServer,
    catalog_version: u32,
    /// Whether it had yet to replay what is decoded, so that a file may be missing for now.
    is_behind: bool,
    wal: SpoolReader,
    timeline: Timeline,
    bytes: u64,
}

impl FileSource for StandbyFiles<'_> {
    fn read_pages(&mut self, file: RelFile, first: BlockNumber) -> Result<(Vec<u8>, Lsn)> {
        ensure!(self.source.has_room_for_toast(), NO_ROOM);
        let major = self.source.spool.cluster().major;
        let path = segment_path(major, self.catalog_version, file, first / RELSEG_SIZE);
        let read = async {
            let offset = (first % RELSEG_SIZE) as usize * PAGE_SIZE;
            let pages = self.server.read(&path, offset, READ_SIZE).await;
            let pages = pages.with_context(|| format!("cannot read {path}"))?;
            ensure!(
                pages.is_some() || first > 0 || !self.is_behind,
                "it has yet to replay the WAL that makes {path}"
            );
            anyhow::Ok((pages.unwrap_or_default(), self.server.position().await?))
        };
        let (pages, ahead) = self.source.block_on(read).context("stopped")??;
        self.bytes += pages.len() as u64;
        self.source.toast.send_modify(|status| {
            if let Some(filling) = &mut status.filling {
                (filling.bytes, filling.done) = (self.bytes, filling.done + 1);
            }
        });
        Ok((pages, ahead))
    }

    fn read_wal(&mut self, buffer: &mut [u8]) -> Result<usize> {
        self.source.block_on(self.wal.wait(PATIENCE));
        let read = self.wal.read(buffer)?;
        ensure!(
            self.source.spool.head().timeline == self.timeline,
            "the primary changed its timeline"
        );
        ensure!(read > 0, "it has WAL that waltee has not received");
        Ok(read)
    }
}
