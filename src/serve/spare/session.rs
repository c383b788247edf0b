//! Answering a spare's requests.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};
use xxhash_rust::xxh3::xxh3_128;

use super::Spare;
use crate::serve::{ClientSession, Failure, Shared, slots};
use crate::store::disk::{self, At};
use crate::store::{Ancestry, Owner, SlotName, SourceDir, SpareRounds, Staging};
use crate::upstream::{
    FirstState, SPARE_VERSION, SpareReply, SpareRequest, parse_spare_message, write_spare_message,
};
use crate::wire::{Connection, SqlState, backend};

/// The longest that the spare's slots are behind, unless someone waits for it.
const ROUND: Duration = Duration::from_millis(200);
/// A spare that neither reads nor asks for this long is cut off.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);
/// When the spare leaves, the primary has this long to confirm the first before its targets pause.
const PARTING_TIME: Duration = Duration::from_secs(1);
const CHUNK_SIZE: u64 = 1 << 20;
const LINK_ATTEMPTS: u32 = 20;

struct SpareSession<'a> {
    connection: &'a mut Connection,
    shared: &'a Shared,
    id: u32,
    owner: Owner,
    ancestry: Ancestry,
    /// When the last answer ended. The spare's next request shows that it had not taken over by then.
    answered: Instant,
    /// It is there once the spare has joined.
    joined: Option<Joined>,
    /// The digest of each small file as the spare has it, once a round has been answered.
    sent: Option<BTreeMap<PathBuf, u128>>,
}

struct Joined {
    spare: Spare,
    rounds: SpareRounds,
}

impl ClientSession {
    /// Serves a spare until it leaves.
    pub(in crate::serve) async fn serve_spare(&mut self, version: &[u8]) -> Result<(), Failure> {
        if version != SPARE_VERSION.as_bytes() {
            let message = format!("this waltee is version {SPARE_VERSION}");
            return Err(Failure::error(SqlState::FEATURE_NOT_SUPPORTED, message));
        }
        let (id, shared) = (self.id(), &*self.shared);
        let serve = async {
            let mut session = SpareSession {
                connection: &mut self.connection,
                shared,
                id,
                owner: shared.spare.pairing().await?.owner,
                ancestry: block_in_place(|| Ancestry::load(&shared.dir))?,
                answered: Instant::now(),
                joined: None,
                sent: None,
            };
            backend::copy_both_response(session.connection.outbox.buffer());
            session.run().await
        };
        serve.await.map_err(|error| match error.downcast() {
            Ok(closed) => Failure::Closed(closed),
            Err(error) => Failure::fatal(SqlState::NOT_IN_PREREQUISITE_STATE, format!("{error:#}")),
        })
    }
}

impl SpareSession<'_> {
    async fn run(&mut self) -> Result<()> {
        loop {
            self.flush().await?;
            // A spare asks for nothing while it receives the WAL of its copy.
            let frame = loop {
                match timeout(LONGEST_SILENCE, self.connection.inbox.next()).await {
                    Ok(frame) => break frame?,
                    Err(_) => {
                        let away = self.shared.spare.heard().progressed.elapsed();
                        ensure!(away < LONGEST_SILENCE, "the spare has gone silent");
                    }
                }
            };
            let state = match parse_spare_message(&frame)? {
                SpareRequest::Look => self.state(),
                SpareRequest::Join(spare) => self.join(spare).await?,
                SpareRequest::Copy => self.copy().await?,
                SpareRequest::Follow => self.follow().await?,
            };
            self.answered = Instant::now();
            self.send(&SpareReply::State(Box::new(state))).await?;
        }
    }

    async fn join(&mut self, id: u32) -> Result<FirstState> {
        let Shared { slots, spare, .. } = self.shared;
        let rounds = slots.connect_spare();
        let rounds = rounds.context("it has a spare already, and takes only one")?;
        spare.join(id, self.id).await?;
        let spare = spare.clone();
        self.joined = Some(Joined { spare, rounds });
        Ok(self.state())
    }

    /// The files are linked first, so the source runs on undisturbed. Only a failover writes over
    /// any part of them that a checkpoint counts on.
    async fn copy(&mut self) -> Result<FirstState> {
        let shared = self.shared;
        let spare = &self.joined()?.spare;
        spare.keep_wal(slots::acquire(&shared.slots, &SlotName::of_spare(), self.id).await?)?;
        let timeline = match shared.spool.cluster().major.is_decoded() {
            true => {
                let head = timeout(LONGEST_SILENCE / 2, shared.readable_log()).await;
                head.context("it is not decoding yet")??.timeline
            }
            false => shared.spool.head().timeline,
        };
        let links = link(&shared.dir).await?;
        for path in block_in_place(|| disk::files_under(links.path()))? {
            let file = block_in_place(|| disk::open_to_read(&path))?;
            self.send_file(&links, &path, file).await?;
        }
        block_in_place(|| drop(links));
        let state = self.state();
        ensure!(
            state.timeline == timeline,
            "the primary changed its timeline"
        );
        Ok(state)
    }

    /// A target's slot never passes its note, so the slots are listed before the files are read.
    async fn follow(&mut self) -> Result<FirstState> {
        let Joined { spare, rounds } = self.joined()?;
        ensure!(!spare.is_retired(), "it has retired this spare");
        spare.0.lease.renew(self.answered);
        rounds.next(self.sent.is_some(), ROUND).await;
        let (state, dir) = (self.state(), &self.shared.dir);
        let mut before = self.sent.take().unwrap_or_default();
        let mut sent = BTreeMap::new();
        for (path, content) in block_in_place(|| small_files(dir))? {
            let digest = xxh3_128(&content);
            if before.remove(&path) != Some(digest) {
                self.send_file(dir, &path, &content[..]).await?;
            }
            sent.insert(path, digest);
        }
        for path in before.into_keys() {
            self.send(&SpareReply::Removed(relative(dir, &path)))
                .await?;
        }
        self.sent = Some(sent);
        Ok(state)
    }

    fn state(&self) -> FirstState {
        let Shared {
            spool,
            log,
            slots,
            spare,
            ..
        } = self.shared;
        // The starts are read before the slots, so that no slot is before them.
        let (wal_start, log_start) = (spool.start(), log.start().unwrap_or_default());
        let (head, own) = (spool.head(), SlotName::of_spare());
        let lasting = (slots.list().into_iter()).filter(|it| !it.temporary && it.name != own);
        FirstState {
            owner: self.owner,
            slot: spare.0.slot.clone(),
            settings: spare.0.settings.borrow().clone(),
            ancestry: self.ancestry.0.iter().map(|it| it.system_id).collect(),
            server: spare.0.primary.server(),
            timeline: head.timeline,
            settled: head.settled,
            wal_start,
            log_start,
            orphans: (log.forks().iter())
                .map(|it| (it.timeline, it.orphan_count()))
                .collect(),
            slots: lasting.map(|it| (it.name, it.slot)).collect(),
        }
    }

    async fn send_file(&mut self, dir: &SourceDir, path: &Path, mut file: impl Read) -> Result<()> {
        self.send(&SpareReply::File(relative(dir, path))).await?;
        loop {
            let mut chunk = Vec::new();
            let read = block_in_place(|| (&mut file).take(CHUNK_SIZE).read_to_end(&mut chunk));
            if read.at("read", path)? == 0 {
                return Ok(());
            }
            self.send(&SpareReply::Data(chunk.into())).await?;
            // Small files tell nothing of the spare's WAL.
            if dir.path() != self.shared.dir.path() {
                self.shared.spare.heard().progressed = Instant::now();
            }
        }
    }

    async fn send(&mut self, reply: &SpareReply) -> Result<()> {
        write_spare_message(self.connection.outbox.buffer(), reply);
        self.flush().await
    }

    async fn flush(&mut self) -> Result<()> {
        let flushed = timeout(LONGEST_SILENCE, self.connection.outbox.flush()).await;
        Ok(flushed.context("the spare has stopped reading")??)
    }

    fn joined(&self) -> Result<&Joined> {
        self.joined.as_ref().context("the spare has not joined")
    }
}

impl Drop for Joined {
    fn drop(&mut self) {
        self.spare.0.lease.limit(PARTING_TIME);
    }
}

async fn link(dir: &SourceDir) -> Result<Staging> {
    for _ in 0..LINK_ATTEMPTS {
        let links = block_in_place(|| Staging::new(dir, "spare"))?;
        if block_in_place(|| links.link_decoded(dir))? {
            return Ok(links);
        }
        sleep(ROUND).await;
    }
    anyhow::bail!("its checkpoints change too often for a copy")
}

/// Returns the files that the spare does not make for itself.
fn small_files(dir: &SourceDir) -> disk::Result<Vec<(PathBuf, Vec<u8>)>> {
    let mut files = Vec::new();
    for part in dir.small_files() {
        for path in disk::files_under(&part)? {
            let content = disk::unless_missing(std::fs::read(&path).at("read", &path))?;
            files.extend(content.map(|it| (path, it)));
        }
    }
    Ok(files)
}

fn relative(dir: &SourceDir, path: &Path) -> String {
    let within = path.strip_prefix(dir.path()).unwrap_or(path);
    within.to_string_lossy().into_owned()
}
