//! What waltee needs of the machine that it runs on.

use std::path::Path;

use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::{AccessFlags, User, access, geteuid};

use super::Verdict;
use crate::config::Config;
use crate::ops::HttpPort;
use crate::serve::Port;
use crate::store::DataDir;

/// Open files for a source and for each of its targets, with some clients.
const FILES_PER_SOURCE: usize = 32;
const FILES_PER_TARGET: usize = 8;

/// `running` names the sources of the waltee that has the data directory, which has their ports.
pub async fn check(config: &Config, running: Option<&[String]>) -> Verdict {
    let mut verdict = Verdict::new("this machine".into());
    if running.is_none() {
        verdict.unless_failed(DataDir::inspect(&config.data_dir));
        writable(&config.data_dir, &mut verdict);
        verdict.unless_failed(config.http.map(HttpPort::bind).transpose());
    }
    for source in &config.sources {
        let outcome = match running.is_some_and(|names| names.contains(&source.name)) {
            true => source.access.check(),
            false => Port::bind(source.access.clone()).await.map(drop),
        };
        verdict.unless_failed(outcome.map_err(|it| it.context(format!("source {}", source.name))));
    }
    let files =
        (config.sources.iter()).map(|it| FILES_PER_SOURCE + FILES_PER_TARGET * it.targets.len());
    let needed = files.sum::<usize>() as u64;
    if let Ok((_, limit)) = getrlimit(Resource::RLIMIT_NOFILE)
        && limit < needed
    {
        let problem = format!("only {limit} files may be open, and waltee wants about {needed}");
        verdict.warning(
            problem,
            format!("raise the hard limit: LimitNOFILE={}", needed * 4),
        );
    }
    verdict
}

/// Whether this user can write in `dir`, or create it.
pub fn writable(dir: &Path, verdict: &mut Verdict) {
    let existing = dir
        .ancestors()
        .find(|it| it.exists())
        .unwrap_or(Path::new("."));
    if !existing.is_dir() {
        verdict.error(
            format!("{} is not a directory", existing.display()),
            "choose another path",
        );
    } else if let Err(cause) = access(existing, AccessFlags::W_OK | AccessFlags::X_OK) {
        let user = User::from_uid(geteuid()).ok().flatten();
        let user = user.map_or(geteuid().to_string(), |it| it.name);
        let problem = format!(
            "{user} cannot write in {}: {}",
            existing.display(),
            cause.desc()
        );
        verdict.error(problem, format!("install -d -m 700 -o {user} {dir:?}"));
    }
}
