//! A primary, and at the other end waltee with the standby that serves its SQL.

use super::{Cluster, ClusterBuilder, Endpoint, Process, Waltee, run, wait_until};

pub struct Centre {
    pub standby: Cluster,
    pub waltee: Waltee,
    pub primary: Cluster,
}

impl Centre {
    #[track_caller]
    pub fn start() -> Self {
        Self::of(Cluster::builder())
    }

    #[track_caller]
    pub fn of(primary: ClusterBuilder) -> Self {
        let primary = primary.setting("hot_standby_feedback", "on").start();
        let mut waltee = Waltee::start(&primary);
        let standby = primary.standby(&waltee);
        waltee.set("standby", standby.conninfo());
        waltee.restart();
        standby.catch_up_with(&primary);
        Self {
            standby,
            waltee,
            primary,
        }
    }

    /// Has waltee and the standby ask every role but `postgres` for its password. That of
    /// `postgres` is "postgres", and waltee has it too.
    #[track_caller]
    pub fn require_passwords(&mut self) {
        self.primary.sql("ALTER ROLE postgres PASSWORD 'postgres'");
        self.standby.catch_up_with(&self.primary);
        let with_password = |conninfo: String| conninfo + " password=postgres";
        (self.standby).set("primary_conninfo", &with_password(self.waltee.conninfo()));
        (self.standby).hba("host all postgres all trust\nhost all all all scram-sha-256");
        (self.waltee).set("standby", with_password(self.standby.conninfo()));
        self.waltee.set("trust_loopback", false);
        self.waltee.restart();
        // Other roles can log in once the catalog is loaded, for which this login waits.
        let login = self.waltee.login().logical().password("postgres");
        wait_until("waltee to know the roles", || login.try_connect().is_ok());
    }
}

impl Cluster {
    /// Creates pgbench's tables, filled or not.
    #[track_caller]
    pub fn pgbench_tables(&self, filled: bool) {
        let steps = if filled { "dtGp" } else { "dtp" };
        run(self.program("pgbench").args(["-iq", "-I", steps]));
    }

    /// Runs pgbench at `rate` transactions a second until the result is dropped.
    pub fn pgbench_load(&self, rate: u32) -> Process {
        let steady = ["-n", "--client=3", &format!("--rate={rate}"), "--time=900"];
        Process::spawn(self.program("pgbench").args(steady))
    }

    /// Waits until the last transaction of a [`Self::pgbench_load`] that was dropped has ended.
    #[track_caller]
    pub fn wait_for_pgbench(&self) {
        let sessions = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'";
        self.wait_for_value(sessions, "0");
    }
}
