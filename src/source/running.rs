//! The parts of a running source, and how they are joined.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::sync::watch;
use tokio::task::{JoinSet, block_in_place};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::adoption::discard_previous;
use super::decoding::Decoding;
use super::retention::{Floors, Retention};
use super::spare::{self, Following};
use super::state::TargetConfigs;
use super::{Phase, SourceHandles, SourceState};
use crate::config::SourceConfig;
use crate::serve::{FanOut, Port, PumpSource, Shared, Spare, Standbys};
use crate::store::{
    ChangeLog, Headroom, Pairing, Profile, Slots, SourceDir, Spool, SpoolWriter, disk,
};
use crate::targets::{self, Targets};
use crate::threads::{self, Priority};
use crate::upstream::{CommitWait, Feedback, Primary, ReplicationSession, Standby, WalReceiver};
use crate::wal::Lsn;
use crate::withholding::Withholding;

/// How soon targets stop or start when it becomes doubtful or clear that this is the first.
const ROLE_CHECK: Duration = Duration::from_millis(50);
/// How soon a target that could not be started is tried again.
const START_RETRY: Duration = Duration::from_secs(10);

/// A spare's `config` has its first as the primary.
pub struct Source {
    pub config: SourceConfig,
    pub dir: SourceDir,
    pub state: Arc<SourceState>,
    pub targets: watch::Receiver<TargetConfigs>,
    pub spool: Spool,
    pub profile: Profile,
}

pub enum Role {
    /// It serves its port and runs its targets. The session saves it the first connection.
    First(Port, Option<ReplicationSession>),
    Spare(Following),
}

impl Source {
    /// Runs until `stop`, or until receiving, serving or following fails. Nothing else ends the
    /// relay. Every part has ended when this returns, so the source can be run again at once.
    pub async fn run(self, mut role: Role, stop: CancellationToken) -> Result<()> {
        let _stop_on_failure = stop.drop_guard_ref();
        let (mut config, dir, spool) = (self.config, self.dir, self.spool);
        let (is_first, mut tasks) = (matches!(role, Role::First(..)), JoinSet::new());
        let (address, session) = match &mut role {
            Role::First(port, session) => (Some(port.address()?), session.take()),
            Role::Spare(_) => (None, None),
        };
        if config.wait_for_standby {
            spool.hold();
        }
        let head = spool.head();
        let has_failed_over =
            (session.as_ref()).is_some_and(|it| it.history.timeline() > head.timeline);
        let backlog_end = (head.timeline, backlog_end(&dir, &spool).await);
        let slots = block_in_place(|| Slots::open(&dir.slots(), head.timeline, head.written))?;
        let primary = Primary::new(config.primary.clone(), spool.clone(), self.profile);
        let standbys = block_in_place(|| Standbys::open(&dir, &slots));
        let headroom = Headroom::new(spool.clone(), dir.clone(), config.max_size);
        let writer = SpoolWriter::start_within(&spool, Some(headroom.clone()), stop.clone())?;
        let (feedback_sender, feedback) = watch::channel(Feedback::default());
        let (settings, shared_settings) = watch::channel(Vec::new());
        let spare = Spare::new(
            dir.clone(),
            (primary.clone(), config.slot.to_string()),
            spool.clone(),
            slots.clone(),
            feedback_sender.clone(),
            shared_settings,
        );
        background(primary.clone().expire_backfills(), &mut tasks, &stop);
        let slot = config.slot.to_string();
        let mut receiver =
            WalReceiver::new(primary.clone(), slot, writer, feedback.clone(), session);
        if is_first {
            let replayed = standbys.clone().publish_replayed(feedback_sender.clone());
            background(replayed, &mut tasks, &stop);
            let horizons = (standbys.clone()).publish_horizons(
                feedback_sender,
                dir.clone(),
                slots.clone(),
                spool.clone(),
            );
            background(horizons, &mut tasks, &stop);
            let (holds, alerts) = (config.wait_for_standby, &self.state.alerts);
            let commit_wait = CommitWait::watch(primary.clone(), feedback, holds, alerts.clone());
            background(commit_wait, &mut tasks, &stop);
            let absence = spare.clone().watch(config.spare_timeout, alerts.clone());
            background(absence, &mut tasks, &stop);
            background(spare.clone().keep_lease(), &mut tasks, &stop);
            background(
                spare.clone().keep_pairing(alerts.clone()),
                &mut tasks,
                &stop,
            );
            let (standby, slot) = (config.standby.clone(), config.slot.to_string());
            let leftovers = (primary.clone()).watch_leftovers(standby, slot, alerts.clone());
            background(leftovers, &mut tasks, &stop);
            receiver = receiver.with_fence(dir.clone(), config.standby.clone());
        }
        let log = ChangeLog::new(dir.log());
        let withholding =
            block_in_place(|| Withholding::open(&dir, log.clone(), self.state.alerts.clone()));
        config.redaction.history = Some(withholding.history());
        let (state, follower) = (self.state.clone(), withholding.clone());
        // A spare is sent the file `names`, and so it follows no names itself.
        let configure = move |targets: &TargetConfigs| {
            if is_first {
                follower.configure(state.config.entries(targets));
                settings.send_replace(spare::shared_settings(&state.config, targets));
            }
        };
        configure(&self.targets.borrow());
        let (directory, directory_reader) = watch::channel(None);
        let (needs, decoder_needs) = watch::channel(Lsn::ZERO);
        let decoding = Decoding {
            dir: dir.clone(),
            spool: spool.clone(),
            log: log.clone(),
            slots: slots.clone(),
            primary: primary.clone(),
            standby: config.standby.clone(),
            max_size: config.max_size,
            keep_history: config.keep_history,
            headroom,
            alerts: self.state.alerts.clone(),
            settings: config.decoding.clone(),
            withholding: withholding.clone(),
            directory,
            needs,
            checkpoints: watch::Sender::default(),
            toast: watch::Sender::default(),
            stop: stop.clone(),
        };
        let (floors, of_first) = watch::channel(Floors::default());
        let retention = Retention::new(&decoding, (!is_first).then_some(of_first));
        let (notices, toast) = (retention.notices(), decoding.toast.subscribe());
        let decoding = async move {
            // Until then the log would give its readers transactions that the failover has undone.
            if has_failed_over {
                tracing::info!("the primary has failed over; decoding waits for the new timeline");
                let switch = decoding.primary.await_switch(head.timeline);
                decoding.stop.run_until_cancelled(switch).await;
            }
            decoding.run().await;
        };
        let decoder = threads::spawn(Priority::Ordinary, decoding);
        let decoder = decoder.context("cannot start a thread")?;
        background(retention.run(), &mut tasks, &stop);
        background(
            discard_previous(dir.clone(), log.clone()),
            &mut tasks,
            &stop,
        );
        let targets = Targets::new(targets::TargetSource {
            name: config.name.clone(),
            lease: spare.lease().clone(),
            has_taken_over: block_in_place(|| Pairing::load(&dir))
                .is_ok_and(|it| it.is_some_and(|it| it.owner.generation > 0)),
            dir: dir.clone(),
            spool: spool.clone(),
            log: log.clone(),
            slots: slots.clone(),
            directory: directory_reader.clone(),
            redaction: config.redaction.clone(),
            withholding: withholding.clone(),
            primary: primary.clone(),
            standby: config.standby.clone(),
            large_objects: config.decoding.large_objects,
            max_size: config.max_size,
        });
        let (started, wanted) = (self.state.targets.clone(), self.targets);
        let lease = spare.lease().clone();
        let may_write = move || is_first && lease.is_held();
        let running = run_targets(
            targets.clone(),
            wanted,
            started,
            configure,
            may_write,
            stop.clone(),
        );
        tasks.spawn(running.in_current_span());
        let system_id = spool.cluster().system_id;
        let shared = Arc::new(Shared {
            dir,
            primary: primary.clone(),
            standby: config.standby.map(|it| Standby::new(it, system_id)),
            spool: spool.clone(),
            log: log.clone(),
            slots: slots.clone(),
            standbys: standbys.clone(),
            spare,
            fan_out: FanOut::new(PumpSource {
                log: log.clone(),
                spool: spool.clone(),
                withholding: withholding.clone(),
            }),
            directory: directory_reader,
            backlog_end,
            redaction: config.redaction,
            withholding,
            stop: stop.clone(),
        });
        self.state.enter(Phase::Running(Arc::new(SourceHandles {
            primary,
            spool: spool.clone(),
            log: log.clone(),
            slots: slots.clone(),
            standbys,
            targets,
            decoder_needs,
            notices,
            toast,
            shared: shared.clone(),
        })));
        address.inspect(|address| tracing::info!("listening on {address}"));
        let receiving = essential(receiver.run(stop.clone()), &stop);
        let serving = async {
            match role {
                Role::First(port, _) => essential(port.serve(shared), &stop).await,
                Role::Spare(following) => {
                    let _stop = stop.drop_guard_ref();
                    let following = following.run(spool.clone(), log, slots, floors);
                    let ended = stop.run_until_cancelled(following).await;
                    ended.transpose().map(drop)
                }
            }
        };
        let (received, served) = tokio::join!(receiving, serving);
        while tasks.join_next().await.is_some() {}
        decoder.await;
        received.and(served)
    }
}

/// Returns the position that a resumed decoder must reach before its roles are up to date.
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

/// Runs the targets that are `wanted`, for as long as it `may_write`, until `stop`. One whose
/// settings change is started anew.
async fn run_targets(
    targets: Targets,
    mut wanted: watch::Receiver<TargetConfigs>,
    started: watch::Sender<TargetConfigs>,
    configure: impl Fn(&TargetConfigs),
    may_write: impl Fn() -> bool,
    stop: CancellationToken,
) {
    let mut running = TargetConfigs::new();
    let is_among = |all: &TargetConfigs, target| all.iter().any(|it| Arc::ptr_eq(it, &target));
    loop {
        let (next, writes) = (wanted.borrow_and_update().clone(), may_write());
        let gone: TargetConfigs = running
            .extract_if(.., |it| !writes || !is_among(&next, it.clone()))
            .collect();
        for target in gone {
            targets.stop(&target.name).await;
            tracing::info!("stopped target {}", target.name);
        }
        block_in_place(|| configure(&next));
        let mut failed: Option<Instant> = None;
        for target in next.iter().cloned() {
            if writes && !is_among(&running, target.clone()) {
                match targets.start(target.clone()) {
                    Ok(()) => running.push(target),
                    Err(error) => {
                        tracing::error!("{error:#}; waltee keeps trying");
                        failed = Some(Instant::now());
                    }
                }
            }
        }
        started.send_replace(next);
        let changed = async {
            while may_write() == writes && failed.is_none_or(|it| it.elapsed() < START_RETRY) {
                if let Ok(changed) = timeout(ROLE_CHECK, wanted.changed()).await {
                    return changed;
                }
            }
            Ok(())
        };
        let Some(Ok(())) = stop.run_until_cancelled(changed).await else {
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
