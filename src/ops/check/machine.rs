//! What waltee needs of the machine that it runs on.

use std::path::Path;

use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::{AccessFlags, User, access, geteuid};

use super::findings::Findings;
use crate::config::Config;
use crate::control::RunningConfig;
use crate::ops::http::HttpPort;
use crate::serve::Port;
use crate::store::DataDir;

/// The open files that are needed for a source and for each of its targets, with some clients.
const FILES_PER_SOURCE: usize = 32;
const FILES_PER_TARGET: usize = 8;

/// `running` is of the waltee that has the data directory, whose ports a reload can take over.
pub async fn check(config: &Config, running: Option<&RunningConfig>) -> Findings {
    let mut findings = Findings::new("this machine".into());
    if running.is_none() {
        findings.unless_failed(DataDir::inspect(&config.data_dir));
        writable(&config.data_dir, &mut findings);
    }
    if running.is_none_or(|it| it.fingerprints.http != config.fingerprints.http) {
        findings.unless_failed(config.http.map(HttpPort::bind).transpose());
    }
    for source in &config.sources {
        let mut running = running.iter().flat_map(|it| &it.sources);
        let outcome = match running.any(|it| source.access.overlaps(it.listen)) {
            true => source.access.check(),
            false => Port::bind(source.access.clone()).await.map(drop),
        };
        findings.unless_failed(outcome.map_err(|it| it.context(format!("source {}", source.name))));
    }
    let files =
        (config.sources.iter()).map(|it| FILES_PER_SOURCE + FILES_PER_TARGET * it.targets.len());
    let needed = files.sum::<usize>() as u64;
    if let Ok((_, limit)) = getrlimit(Resource::RLIMIT_NOFILE)
        && limit < needed
    {
        let problem = format!("only {limit} files may be open, and waltee wants about {needed}");
        let fix = format!("raise the hard limit: LimitNOFILE={}", needed * 4);
        findings.warning(problem, fix);
    }
    findings
}

/// Checks that this user can write in `dir`, or create it.
pub fn writable(dir: &Path, findings: &mut Findings) {
    let existing = dir.ancestors().find(|it| it.exists());
    let existing = existing.unwrap_or(Path::new("."));
    let shown = existing.display();
    if !existing.is_dir() {
        findings.error(format!("{shown} is not a directory"), "choose another path");
    } else if let Err(cause) = access(existing, AccessFlags::W_OK | AccessFlags::X_OK) {
        let user = User::from_uid(geteuid()).ok().flatten();
        let user = user.map_or(geteuid().to_string(), |it| it.name);
        let problem = format!("{user} cannot write in {shown}: {}", cause.desc());
        findings.error(problem, format!("install -d -m 700 -o {user} {dir:?}"));
    }
}
