//! A source with one table, and the clients' programs.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use crate::support::*;

pub const DOCKET: &str = "SELECT id, title FROM docket ORDER BY id";

/// A source under `writes = "primary"`, and a directory for the client.
pub struct Site {
    pub centre: Centre,
    pub home: tempfile::TempDir,
}

impl Site {
    pub fn start(primary: ClusterBuilder) -> Self {
        let mut centre = Centre::of(primary);
        centre.primary.sql(
            "CREATE TABLE docket (id int PRIMARY KEY, title text NOT NULL);
             INSERT INTO docket SELECT n, 'case ' || n FROM generate_series(1, 100) n",
        );
        centre.waltee.set("writes", "primary");
        centre.require_passwords();
        let home = scratch();
        Self { centre, home }
    }

    /// Returns the URL of waltee's port.
    pub fn url(&self) -> String {
        url(&self.centre.waltee)
    }

    pub fn change_docket(&self) {
        self.centre.primary.script(
            "INSERT INTO docket SELECT n, 'new ' || n FROM generate_series(101, 150) n;
             UPDATE docket SET title = 'amended ' || id WHERE id % 3 = 0;
             DELETE FROM docket WHERE id % 7 = 0;",
        );
    }

    pub fn docket(&self) -> String {
        self.centre.primary.value(DOCKET)
    }

    /// Returns one of the clients' programs, run in the client's directory.
    pub fn program(&self, path: &str) -> Command {
        let mut command = program(path);
        command
            .current_dir(&self.home)
            .env("HOME", self.home.path());
        command
    }
}

pub fn url(server: &impl Endpoint) -> String {
    format!(
        "postgresql://postgres:postgres@127.0.0.1:{}/postgres",
        server.port()
    )
}

/// Returns a path under the directory in which the clients are installed.
pub fn installed(path: &str) -> PathBuf {
    PathBuf::from(env::var_os("WALTEE_CLIENTS").expect("run scripts/clients")).join(path)
}

pub fn program(path: &str) -> Command {
    Command::new(installed(path))
}
