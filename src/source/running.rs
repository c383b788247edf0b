//! The parts of a running source, and how they are joined.

use std::sync::Arc;

use anyhow::Result;
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::SourceConfig;
use super::decoding::Decoding;
use super::retention::{Decoder, Retention};
use crate::serve::{self, Pending, Port, Shared, Standbys};
use crate::store::{ChangeLog, LogStatus, Profile, Slots, SourceDir, Spool, SpoolWriter};
use crate::target::{self, Targets};
use crate::upstream::{Feedback, Primary, Receiver, Session};
use crate::wal::Lsn;
use crate::wire::Connection;

pub struct Source {
    pub config: SourceConfig,
    pub dir: SourceDir,
    pub port: Port,
    pub spool: Spool,
    pub profile: Profile,
}

impl Source {
    /// Runs until `stop`, or until receiving or serving fails. Nothing else ends the relay.
    pub async fn run(self, session: Option<Session>, stop: CancellationToken) -> Result<()> {
        let _stop_on_failure = stop.drop_guard_ref();
        let Self {
            config,
            dir,
            port,
            spool,
            profile,
        } = self;
        if config.wait_for_standby {
            spool.hold();
        }
        let head = spool.head();
        let slots = block_in_place(|| Slots::open(&dir.slots(), head.timeline, head.written))?;
        let primary = Primary::new(config.primary.clone(), spool.clone(), profile);
        let standbys = Standbys::new();
        let writer = SpoolWriter::start(&spool, stop.clone())?;
        let feedback = feedback(standbys.clone(), &stop);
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
            directory,
            needs,
            stop: stop.clone(),
        };
        let span = tracing::Span::current();
        let decoding = tokio::task::spawn_blocking(move || span.in_scope(|| decoding.run()));
        let decoded = log.head();
        let decoder = move || Decoder {
            needs: *needed.borrow(),
            failed: matches!(decoded.borrow().status, LogStatus::Stopped(_)),
        };
        background(retention.run(decoder), &stop);
        let targets = Targets::new(target::Source {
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
        (config.targets.iter()).try_for_each(|target| targets.start(target.clone()))?;
        background(targets.clone().answer_operators(), &stop);
        let password = config.primary.replication_password();
        let shared = Shared {
            dir,
            profile: primary.profile(),
            primary: Arc::new(primary),
            spool,
            log,
            slots,
            standbys,
            directory: logins,
            own_login: password.map(|password| (config.primary.user().to_owned(), password)),
            exclude: config.exclude,
            hex_types: config.hex_types,
        };

        tracing::info!("listening on {}", port.address()?);
        let receiving = essential(receiver.run(stop.clone()), &stop);
        let serving = essential(port.serve(shared, stop.clone()), &stop);
        let (received, served) = tokio::join!(receiving, serving);
        targets.stop_all().await;
        decoding.await?;
        received.and(served)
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
fn background(part: impl Future<Output = ()> + Send + 'static, stop: &CancellationToken) {
    tokio::spawn((stop.clone().run_until_cancelled_owned(part)).in_current_span());
}

/// Keeps the receiver told of what the standbys report.
fn feedback(standbys: Standbys, stop: &CancellationToken) -> watch::Receiver<Feedback> {
    let (sender, receiver) = watch::channel(Feedback::default());
    let tell = move |replayed, horizons| {
        let new = Feedback { replayed, horizons };
        sender.send_if_modified(|old| std::mem::replace(old, new) != new);
    };
    background(async move { standbys.watch(tell).await }, stop);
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
