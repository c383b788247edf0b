//! The parts of a running source, and how they are joined.

use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::{JoinSet, block_in_place};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::decoding::Decoding;
use super::retention::{Decoder, Retention};
use super::{Phase, SourceHandles, SourceState};
use crate::config::SourceConfig;
use crate::serve::{self, Pending, Port, Shared, Standbys};
use crate::store::{
    ChangeLog, LogStatus, Profile, Progress, Slots, SourceDir, Spool, SpoolWriter, disk,
};
use crate::targets::{self, TargetConfig, Targets};
use crate::upstream::{Feedback, Primary, Receiver, Session, Standby};
use crate::wal::Lsn;
use crate::wire::{ClientLogin, Connection, StandbySession};

/// The targets that a source is to run.
pub type Wanted = Vec<Arc<TargetConfig>>;

pub struct Source {
    pub config: SourceConfig,
    pub dir: SourceDir,
    pub vitals: Arc<SourceState>,
    pub wanted: watch::Receiver<Wanted>,
    pub port: Port,
    pub spool: Spool,
    pub profile: Profile,
}

impl Source {
    /// Runs until `stop`, or until receiving or serving fails. Nothing else ends the relay.
    /// Every part has ended when this returns, so the source can be run again at once.
    pub async fn run(self, session: Option<Session>, stop: CancellationToken) -> Result<()> {
        let _stop_on_failure = stop.drop_guard_ref();
        let Self {
            config,
            dir,
            vitals,
            wanted,
            port,
            spool,
            profile,
        } = self;
        let (address, mut tasks) = (port.address()?, JoinSet::new());
        if config.wait_for_standby {
            spool.hold();
        }
        let head = spool.head();
        let backlog_end = (head.timeline, backlog_end(&dir, &spool).await);
        let slots = block_in_place(|| Slots::open(&dir.slots(), head.timeline, head.written))?;
        let primary = Primary::new(config.primary.clone(), spool.clone(), profile);
        let standbys = Standbys::new();
        let writer = SpoolWriter::start(&spool, stop.clone())?;
        let feedback = feedback(standbys.clone(), &mut tasks, &stop);
        let receiver = Receiver::new(
            primary.clone(),
            config.slot.to_string(),
            writer,
            feedback,
            session,
        );
        let log = ChangeLog::new(dir.log());
        let retention = Retention::new(&config, spool.clone(), log.clone(), slots.clone());
        let (directory, logins) = watch::channel(None);
        let (needs, needed) = watch::channel(Lsn::ZERO);
        let decoding = Decoding {
            dir: dir.clone(),
            spool: spool.clone(),
            log: log.clone(),
            slots: slots.clone(),
            primary: primary.clone(),
            standby: config.standby.clone(),
            max_size: config.max_size,
            old_rows: config.old_rows.clone(),
            directory,
            needs,
            stop: stop.clone(),
        };
        let decoder_ended = start_decoder(decoding)?;
        let (decoded, decoder_needs, notices) = (log.head(), needed.clone(), retention.notices());
        let decoder = move || Decoder {
            needs: *needed.borrow(),
            failed: matches!(decoded.borrow().status, LogStatus::Stopped(_)),
        };
        background(retention.run(decoder), &mut tasks, &stop);
        let targets = Targets::new(targets::Source {
            name: config.name.clone(),
            dir: dir.clone(),
            spool: spool.clone(),
            log: log.clone(),
            slots: slots.clone(),
            directory: logins.clone(),
            standby: config.standby.clone(),
            exclude: config.exclude.clone(),
            hex_types: config.hex_types.clone(),
        });
        tasks.spawn(keep_targets(targets.clone(), wanted, stop.clone()).in_current_span());
        background(targets.clone().answer_operators(), &mut tasks, &stop);
        vitals.enter(Phase::Running(Arc::new(SourceHandles {
            primary: primary.clone(),
            spool: spool.clone(),
            log: log.clone(),
            slots: slots.clone(),
            standbys: standbys.clone(),
            targets,
            decoder_needs,
            notices,
        })));
        let spool_readers = spool.clone();
        let password = config.primary.replication_password();
        let standby =
            (config.standby.clone()).map(|it| Standby::new(it, spool.cluster().system_id));
        let shared = Shared {
            dir,
            profile: primary.profile(),
            primary: Arc::new(primary),
            standby: standby.map(|it| Box::new(it) as _),
            spool,
            log,
            slots,
            standbys,
            directory: logins,
            backlog_end,
            own_login: password.map(|password| (config.primary.user().to_owned(), password)),
            exclude: config.exclude,
            hex_types: config.hex_types,
        };

        tracing::info!("listening on {address}");
        let receiving = essential(receiver.run(stop.clone()), &stop);
        let serving = essential(port.serve(shared, stop.clone()), &stop);
        let (received, served) = tokio::join!(receiving, serving);
        spool_readers.wake_readers();
        while tasks.join_next().await.is_some() {}
        decoder_ended.cancelled().await;
        received.and(served)
    }
}

/// How far a decoder that resumes from a checkpoint has to come before its roles are up to date.
async fn backlog_end(dir: &SourceDir, spool: &Spool) -> Lsn {
    let head = spool.head();
    let checkpoints = block_in_place(|| disk::list(&dir.checkpoints()));
    if head.settled <= spool.start() || checkpoints.is_ok_and(|it| it.is_empty()) {
        return Lsn::ZERO;
    }
    // The decoder gets no further than the last whole record. Damage is for it to report.
    let end = spool.last_record_end(head.timeline, head.settled).await;
    end.unwrap_or(head.settled)
}

/// Gives a token that tells when the decoder has ended. Its thread is not one of the runtime's,
/// whose number is bounded.
fn start_decoder(decoding: Decoding) -> Result<CancellationToken> {
    let (ended, span) = (CancellationToken::new(), tracing::Span::current());
    let (ending, runtime) = (ended.clone().drop_guard(), Handle::current());
    let decode = move || {
        let (_ending, _runtime) = (ending, runtime.enter());
        span.in_scope(|| decoding.run());
    };
    let thread = std::thread::Builder::new().name("decoder".into());
    thread.spawn(decode).context("cannot start a thread")?;
    Ok(ended)
}

/// Runs the targets that are `wanted`, until `stop`. One whose settings change is started anew.
async fn keep_targets(
    targets: Targets,
    mut wanted: watch::Receiver<Wanted>,
    stop: CancellationToken,
) {
    let mut running = Wanted::new();
    let is_among = |all: &Wanted, target| all.iter().any(|it| Arc::ptr_eq(it, &target));
    loop {
        let next = wanted.borrow_and_update().clone();
        let gone: Wanted = running
            .extract_if(.., |it| !is_among(&next, it.clone()))
            .collect();
        for target in gone {
            targets.stop(&target.name).await;
            tracing::info!("stopped target {}", target.name);
        }
        for target in next {
            if !is_among(&running, target.clone()) {
                match targets.start(target.clone()) {
                    Ok(()) => running.push(target),
                    Err(error) => tracing::error!("{error:#}; a reload tries again"),
                }
            }
        }
        let Some(Ok(())) = stop.run_until_cancelled(wanted.changed()).await else {
            return targets.stop_all().await;
        };
    }
}

/// Runs a part as a task of its own. When it ends, so does the source.
async fn essential(
    part: impl Future<Output = Result<()>> + Send + 'static,
    stop: &CancellationToken,
) -> Result<()> {
    let _stop = stop.drop_guard_ref();
    tokio::spawn(part.in_current_span()).await?
}

/// Runs a part that has nothing to finish when the source stops.
fn background(
    part: impl Future<Output = ()> + Send + 'static,
    tasks: &mut JoinSet<()>,
    stop: &CancellationToken,
) {
    let part = stop.clone().run_until_cancelled_owned(part);
    tasks.spawn(async { part.await.unwrap_or_default() }.in_current_span());
}

/// Keeps the receiver told of what the standbys report.
fn feedback(
    standbys: Standbys,
    tasks: &mut JoinSet<()>,
    stop: &CancellationToken,
) -> watch::Receiver<Feedback> {
    let (sender, receiver) = watch::channel(Feedback::default());
    let tell = move |replayed, horizons| {
        let new = Feedback { replayed, horizons };
        sender.send_if_modified(|old| std::mem::replace(old, new) != new);
    };
    background(async move { standbys.watch(tell).await }, tasks, stop);
    receiver
}

impl serve::Primary for Primary {
    fn position(&self) -> Pending<'_, Option<Lsn>> {
        Box::pin(self.position())
    }

    fn backfill(&self, from: Lsn) -> Pending<'_, Result<()>> {
        Box::pin(self.backfill(from))
    }

    fn connect(&self) -> Pending<'_, Result<Connection>> {
        Box::pin(async { Ok(self.connect().await?.connection) })
    }
}

impl serve::Standby for Standby {
    fn visit<'a>(&'a self, guest: &'a ClientLogin) -> Pending<'a, Result<StandbySession>> {
        Box::pin(self.visit(guest))
    }

    fn progress(&self) -> Pending<'_, Result<Progress>> {
        Box::pin(self.progress())
    }

    fn replay(&self, position: Lsn) -> Pending<'_, Result<()>> {
        Box::pin(self.replay(position))
    }

    fn exports_whole<'a>(&'a self, snapshot: &'a str) -> Pending<'a, Result<bool>> {
        Box::pin(self.exports_whole(snapshot))
    }
}
