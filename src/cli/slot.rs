//! `waltee slot`: the slots of a source, as its operator sees them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::config::Config;
use crate::serve::control::Request;
use crate::serve::{Position, Reading};
use crate::store::{Condition, DataDir, Listed, Slots, SourceDir, Spool, disk};
use crate::wal::{Lsn, Timeline};

/// List, create, move, drop or resume the replication slots that waltee keeps
#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    /// The configuration file that waltee runs with
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,
    /// The data directory, in place of --config
    #[arg(long, value_name = "DIR", global = true)]
    data_dir: Option<PathBuf>,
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
        at: Position,
    },
    /// Move a slot that is not in use, forwards or back
    Move {
        slot: String,
        /// An LSN, oldest or now
        position: Position,
    },
    /// Remove a slot that is not in use, and release the data that it holds
    Drop { slot: String },
    /// Let a slot go on that was stopped because a failover undid what it was sent
    Resume { slot: String },
}

pub fn run(arguments: Arguments) -> Result<()> {
    let root = match (arguments.config, arguments.data_dir) {
        (Some(config), None) => Config::data_dir_in(&config)?,
        (None, Some(root)) => root,
        _ => bail!("give either --config or --data-dir"),
    };
    let sources = sources(&root, arguments.source.as_deref())?;
    let request = match arguments.action {
        Action::List => Request::ListSlots,
        _ if sources.len() > 1 => bail!("choose a source with --source: {}", sources.join(", ")),
        Action::Create {
            slot,
            database,
            plugin,
            two_phase,
            at,
            ..
        } => {
            let reading = database.map(|database| Reading {
                database,
                plugin,
                two_phase,
            });
            Request::CreateSlot(slot, reading, at)
        }
        Action::Move { slot, position } => Request::MoveSlot(slot, position),
        Action::Drop { slot } => Request::DropSlot(slot),
        Action::Resume { slot } => Request::ResumeSlot(slot),
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let mut rows = vec![["SOURCE", "SLOT", "KIND", "POSITION", "STATE"].map(String::from)];
    for source in &sources {
        let slots = runtime.block_on(execute(&request, &root, source))?;
        rows.extend(slots.iter().map(|listed| describe(source, listed)));
    }
    let position = |slot: &str| {
        let row = rows.iter().find(|[_, name, ..]| name == slot);
        row.map_or("-", |[.., position, _]| position)
    };
    let text = match request {
        Request::CreateSlot(slot, ..) => format!("created slot {slot} at {}\n", position(&slot)),
        Request::MoveSlot(slot, _) => format!("moved slot {slot} to {}\n", position(&slot)),
        Request::ListSlots => table(&rows),
        Request::DropSlot(slot) => format!("dropped slot {slot}\n"),
        Request::ResumeSlot(slot) => format!("resumed slot {slot}\n"),
    };
    super::print(&text)
}

/// The sources that the directory holds, or the chosen one of them.
pub(super) fn sources(root: &Path, chosen: Option<&str>) -> Result<Vec<String>> {
    let mut names = disk::list(root)?;
    names.retain(|name| Spool::exists(&SourceDir::new(root, name).wal()));
    let root = root.display();
    match chosen {
        _ if names.is_empty() => bail!("{root} holds no source; give waltee's data directory"),
        None => Ok(names),
        Some(name) if names.iter().any(|known| known == name) => Ok(vec![name.to_owned()]),
        Some(name) => bail!("{root} has no source {name:?}, only {}", names.join(", ")),
    }
}

async fn execute(request: &Request, root: &Path, source: &str) -> Result<Vec<Listed>> {
    let dir = SourceDir::new(root, source);
    if let Some(slots) = request.send(&dir).await? {
        return Ok(slots);
    }
    let _lock =
        DataDir::inspect(root).with_context(|| format!("source \"{source}\" does not answer"))?;
    // Where the spool ends is not known here, so a stream cut off by a crash may have sent anything.
    let slots = Slots::open(&dir.slots(), Timeline(0), Lsn::MAX)?;
    request.execute(&slots, None).await
}

fn describe(source: &str, listed: &Listed) -> [String; 5] {
    let slot = &listed.slot;
    let kind = slot
        .logical
        .as_ref()
        .map_or("physical", |logical| &logical.plugin);
    let position = match slot.position {
        Lsn::ZERO => "-".to_owned(),
        position => position.to_string(),
    };
    let state = match (slot.condition, listed.user) {
        (Condition::Lost, _) => "lost".to_owned(),
        (Condition::SawOrphans { fork }, _) => format!("stopped: was sent orphans after {fork}"),
        (Condition::Sound, Some(_)) if listed.temporary => "active, temporary".to_owned(),
        (Condition::Sound, Some(_)) => "active".to_owned(),
        (Condition::Sound, None) => "idle".to_owned(),
    };
    [
        source.to_owned(),
        listed.name.to_string(),
        kind.to_owned(),
        position,
        state,
    ]
}

pub(super) fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let widths: [usize; N] =
        std::array::from_fn(|n| rows.iter().map(|row| row[n].len()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}  "));
        format!("{}\n", cells.collect::<String>().trim_end())
    };
    rows.iter().map(line).collect()
}
