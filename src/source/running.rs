//! The parts of a running source, and how they are joined.

use anyhow::Result;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::SourceConfig;
use crate::store::{Profile, SourceDir, Spool, SpoolWriter};
use crate::upstream::{Feedback, Primary, Receiver, Session};

pub struct Source {
    pub config: SourceConfig,
    pub dir: SourceDir,
    pub spool: Spool,
    pub profile: Profile,
}

impl Source {
    /// Runs until `stop`, or until the receiver fails. No other part's failure ends the relay.
    pub async fn run(self, session: Option<Session>, stop: CancellationToken) -> Result<()> {
        let Self { config, spool, .. } = self;
        if config.wait_for_standby {
            spool.hold();
        }
        let primary = Primary::new(config.primary.clone(), spool.clone());
        let (_feedback, reports) = watch::channel(Feedback::default());
        let writer = SpoolWriter::start(&spool, stop.clone())?;
        let receiver = Receiver::new(primary, config.slot.to_string(), writer, reports, session);
        receiver.run(&stop).await
    }
}
