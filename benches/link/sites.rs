//! One primary, followed at the same time by a native standby, a native subscriber, and waltee with
//! an edge and a standby of its own. Each of the three links passes a proxy that counts.

use crate::quiet_primary;
use crate::support::*;

/// The bytes of the native standby's link, of the subscriber's, and of the edge's.
pub type Bytes = [u64; 3];

pub struct Sites {
    pub primary: Cluster,
    pub edge: Edge,
    pub waltee: Waltee,
    /// What the two base backups took.
    pub backups: Bytes,
    /// The native standby, waltee's standby and the subscriber.
    copies: [Cluster; 3],
    links: [Wan; 3],
}

impl Sites {
    /// `load` fills the primary, and the subscriber in the same way.
    pub fn start(load: impl Fn(&Cluster), edge_flags: &[&str]) -> Self {
        let [primary, subscriber] = [(); 2].map(|()| {
            let cluster = quiet_primary().setting("wal_keep_size", "4GB").start();
            load(&cluster);
            cluster
        });
        primary.sql("CREATE PUBLICATION everything FOR ALL TABLES; CHECKPOINT");
        let edge = Edge::with_flags(&primary, edge_flags);
        let links = [Wan::to(&primary), Wan::to(&primary), Wan::to(&edge)];
        let waltee = edge.waltee(&links[2]).start();
        waltee.logical().create_slot("seeded", "pgoutput");

        let seeded = links[2].bytes();
        let copies = [
            primary.standby(&links[0]),
            primary.standby(&waltee),
            subscriber,
        ];
        let backups = [links[0].bytes(), 0, links[2].bytes() - seeded];
        copies[2].sql(&format!(
            "CREATE SUBSCRIPTION native CONNECTION '{}' PUBLICATION everything WITH (copy_data = false)",
            links[1].conninfo()
        ));
        Self {
            primary,
            edge,
            waltee,
            backups,
            copies,
            links,
        }
    }

    /// Returns the bytes that `work` takes, until all three copies give the primary's `digest`.
    pub fn count(&self, digest: &str, work: impl FnOnce()) -> Bytes {
        let before = self.settle(digest);
        work();
        let after = self.settle(digest);
        [0, 1, 2].map(|link| after[link] - before[link])
    }

    /// The digest is read first, since reading can set hint bits and so write WAL.
    fn settle(&self, digest: &str) -> Bytes {
        let expected = self.primary.value(digest);
        for standby in &self.copies[..2] {
            standby.catch_up_with(&self.primary);
        }
        for copy in &self.copies {
            copy.wait_for_value(digest, &expected);
        }
        self.links.each_ref().map(Wan::bytes)
    }
}

/// Runs so many transactions over four connections, and returns how many that was exactly.
pub fn pgbench(primary: &Cluster, transactions: usize, options: &[&str]) -> usize {
    const CLIENTS: usize = 4;
    let (each, mut pgbench) = (scaled(transactions / CLIENTS), primary.program("pgbench"));
    pgbench.args(["--no-vacuum", &format!("-c{CLIENTS}"), &format!("-t{each}")]);
    run(pgbench.args(options));
    each * CLIENTS
}
