//! `waltee target`: show the targets of a running waltee, get a stopped one going, and check a mirror.

mod schema;
mod verify;

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};

use super::operator::{DataDirFlags, sources, table};
use super::process::print;
use crate::control::ControlRequest;
use crate::ops::fleet;
use crate::targets::control::Order;
use crate::targets::{TargetState, TargetStatus};

/// Show the targets, get a stopped one going again, or compare a mirror with its sources
#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    data_dir: DataDirFlags,
    /// The source, if the target reads several
    #[arg(long, value_name = "NAME", global = true)]
    source: Option<String>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show how each target stands with each source, and why it is stopped if it is
    Show {
        target: Option<String>,
    },
    /// Try again what stopped a target, for all of its stopped sources unless one is named
    Retry {
        target: String,
    },
    /// Go on without the transaction that stopped a target
    Skip {
        target: String,
        /// Only its changes to this table, by its name at the source
        #[arg(long, value_name = "SCHEMA.TABLE")]
        table: Option<String>,
    },
    /// Replace one source's rows at a PostgreSQL target with a new copy
    Recopy {
        target: String,
        /// Only this table, by its name at the source
        #[arg(long, value_name = "SCHEMA.TABLE")]
        table: Option<String>,
    },
    Verify(verify::Arguments),
    /// Print the DDL that gives an empty mirror its tables, and the sources' indexes
    Schema {
        target: String,
    },
}

pub fn run(
    Arguments {
        action,
        data_dir,
        source,
    }: Arguments,
) -> Result<ExitCode> {
    let (target, order) = match action {
        Action::Show { target } => (target, None),
        Action::Retry { target } => (Some(target), Some(Order::Retry)),
        Action::Skip { target, table } => (
            Some(target),
            Some(table.map_or(Order::Skip, Order::SkipTable)),
        ),
        Action::Recopy { target, table } => (Some(target), Some(Order::Recopy(table))),
        Action::Verify(arguments) => {
            return Ok(verify::run(arguments, data_dir, source.as_deref()));
        }
        Action::Schema { target } => {
            return schema::run(&target, data_dir, source.as_deref()).map(|()| ExitCode::SUCCESS);
        }
    };
    let root = data_dir.path()?;
    let found = find(&root, source.as_deref(), target.as_deref())?;
    give(&root, found, order).map(|()| ExitCode::SUCCESS)
}

fn ask(
    root: &Path,
    source: &str,
    order: Option<(String, Order)>,
) -> Result<Option<Vec<TargetStatus>>> {
    ControlRequest::Targets(source.into(), order).send(root)
}

/// Returns how the chosen targets stand with the chosen sources.
fn find(root: &Path, source: Option<&str>, target: Option<&str>) -> Result<Vec<TargetStatus>> {
    let mut answers = Vec::new();
    for source in sources(root, source)? {
        answers.push(ask(root, &source, None)?);
    }
    let running = answers.iter().any(Option::is_some);
    ensure!(running, "waltee is not running in {}", root.display());
    let mut found: Vec<_> = answers.into_iter().flatten().flatten().collect();
    found.sort_by(|a, b| a.target.cmp(&b.target));
    if let Some(name) = target {
        found.retain(|status| status.target == *name);
        ensure!(
            !found.is_empty(),
            "no target {name:?} is running; waltee target show lists them"
        );
    }
    Ok(found)
}

fn give(root: &Path, mut found: Vec<TargetStatus>, order: Option<Order>) -> Result<()> {
    let Some(order) = order else {
        return print(&show(&found));
    };
    if order == Order::Retry {
        found.retain(|status| {
            let copy_waits = (status.copying.as_ref()).is_some_and(|it| it.waiting.is_some());
            copy_waits
                || !status.stopped_tables.is_empty()
                || matches!(
                    status.state,
                    TargetState::Stopped(_) | TargetState::Waiting(_)
                )
        });
        ensure!(!found.is_empty(), "nothing is stopped or waiting there");
    } else if found.len() > 1 {
        let names: Vec<_> = found.iter().map(|status| &*status.source).collect();
        bail!("choose a source with --source: {}", names.join(", "));
    }
    for status in found {
        let place = format!("target {}, source {}", status.target, status.source);
        let request = Some((status.target.clone(), order.clone()));
        let answer = ask(root, &status.source, request).context(place.clone())?;
        answer.context("waltee has stopped")?;
        print(&match &order {
            Order::Retry => format!("{place}: retrying\n"),
            Order::Skip => format!("{place}: skipping what had it {status}\n"),
            Order::SkipTable(table) => format!("{place}: skipping what had {table} stopped\n"),
            Order::Recopy(_) => format!("{place}: copying again\n"),
        })?;
    }
    Ok(())
}

fn show(found: &[TargetStatus]) -> String {
    let mut rows = vec![["TARGET", "SOURCE", "POSITION", "STATE"].map(String::from)];
    rows.extend(found.iter().map(|status| {
        let position = status.position.map_or("-".into(), |lsn| lsn.to_string());
        let (target, source) = (status.target.clone(), status.source.clone());
        [target, source, position, status.to_string()]
    }));
    let copies = found
        .iter()
        .filter_map(|it| Some((it.target.as_str(), it.copying.as_ref()?.into())));
    table(&rows) + &fleet::copies(copies)
}
