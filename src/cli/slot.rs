//! `waltee slot`: the slots of a source, as its operator sees them.

use std::path::Path;

use anyhow::{Context, Result, bail};

use super::operator::sources;
use super::operator::{DataDirFlags, table};
use super::process::{block_on, print};
use crate::control::ControlRequest;
use crate::serve::{LogicalOptions, SlotPosition, SlotRequest};
use crate::store::{DataDir, SlotInfo, SlotState, Slots, SourceDir};
use crate::wal::{Lsn, Timeline};

/// List, create, move, drop or resume the replication slots that waltee keeps
#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    data_dir: DataDirFlags,
    /// The source, if there are several
    #[arg(long, value_name = "NAME", global = true)]
    source: Option<String>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show each slot with its position and state
    List,
    /// Make a slot for a consumer or a standby that is yet to come
    Create {
        slot: String,
        /// The database whose changes the slot gives
        #[arg(long, value_name = "NAME", required_unless_present = "physical")]
        database: Option<String>,
        /// The output plugin
        #[arg(long, value_name = "NAME", default_value = "pgoutput")]
        plugin: String,
        /// Send prepared transactions when they are prepared
        #[arg(long)]
        two_phase: bool,
        /// Keep WAL, in place of changes
        #[arg(long, conflicts_with_all = ["database", "plugin", "two_phase"])]
        physical: bool,
        /// Where it starts: an LSN, oldest or now
        #[arg(long, value_name = "POSITION", default_value = "now")]
        at: SlotPosition,
    },
    /// Move a slot that is not in use, forwards or back
    Move {
        slot: String,
        /// An LSN, oldest or now
        position: SlotPosition,
    },
    /// Remove a slot that is not in use, and release the data that it holds
    Drop { slot: String },
    /// Let a slot go on that was stopped because a failover undid what it was sent
    Resume { slot: String },
}

pub fn run(arguments: Arguments) -> Result<()> {
    let root = arguments.data_dir.path()?;
    let sources = sources(&root, arguments.source.as_deref())?;
    let request = match arguments.action {
        Action::List => SlotRequest::List,
        _ if sources.len() > 1 => bail!("choose a source with --source: {}", sources.join(", ")),
        Action::Create {
            slot,
            database,
            plugin,
            two_phase,
            at,
            ..
        } => {
            let options = database.map(|database| LogicalOptions {
                database,
                plugin,
                two_phase,
            });
            SlotRequest::Create(slot, options, at)
        }
        Action::Move { slot, position } => SlotRequest::Move(slot, position),
        Action::Drop { slot } => SlotRequest::Drop(slot),
        Action::Resume { slot } => SlotRequest::Resume(slot),
    };
    let mut rows = vec![["SOURCE", "SLOT", "KIND", "POSITION", "STATE"].map(String::from)];
    for source in &sources {
        let slots = execute(&request, &root, source)?;
        rows.extend(slots.iter().map(|listed| describe(source, listed)));
    }
    let position = |slot: &str| {
        let row = rows.iter().find(|[_, name, ..]| name == slot);
        row.map_or("-", |[.., position, _]| position)
    };
    let text = match request {
        SlotRequest::Create(slot, ..) => format!("created slot {slot} at {}\n", position(&slot)),
        SlotRequest::Move(slot, _) => format!("moved slot {slot} to {}\n", position(&slot)),
        SlotRequest::List => table(&rows),
        SlotRequest::Drop(slot) => format!("dropped slot {slot}\n"),
        SlotRequest::Resume(slot) => format!("resumed slot {slot}\n"),
    };
    print(&text)
}

/// Has the running waltee carry out `request`, or else does so on the source's files.
fn execute(request: &SlotRequest, root: &Path, source: &str) -> Result<Vec<SlotInfo>> {
    if let Some(slots) = ControlRequest::Slots(source.into(), request.clone()).send(root)? {
        return Ok(slots);
    }
    let dir = SourceDir::new(root, source);
    let _lock =
        DataDir::inspect(root).with_context(|| format!("source \"{source}\" does not answer"))?;
    // Where the spool ends is not known here, so a stream cut off by a crash may have sent anything.
    let slots = Slots::open(&dir.slots(), Timeline(0), Lsn::MAX)?;
    block_on(request.run(&slots, None))
}

fn describe(source: &str, listed: &SlotInfo) -> [String; 5] {
    let slot = &listed.slot;
    let kind = slot.logical.as_ref().map_or("physical", |it| &it.plugin);
    let position = slot.reserved().map_or("-".into(), |lsn| lsn.to_string());
    let state = match (slot.condition, listed.user) {
        (SlotState::Lost, _) => "lost",
        (SlotState::SawOrphans { fork }, _) => &format!("stopped: was sent orphans after {fork}"),
        (SlotState::Sound, Some(_)) if listed.temporary => "active, temporary",
        (SlotState::Sound, Some(_)) => "active",
        (SlotState::Sound, None) => "idle",
    };
    [source, listed.name.as_str(), kind, &position, state].map(String::from)
}
