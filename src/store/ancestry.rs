//! The clusters that a source has been before its present one.
//!
//! `pg_upgrade` makes a cluster with another system identifier, on timeline 1 again, whose WAL
//! starts beyond the old one's end. So an LSN keeps its meaning, and only what is stored beside it
//! has to be translated.

use super::TimelineHistory;
use super::data_dir::SourceDir;
use super::disk;
use super::metadata::FormerCluster;
use super::stored::{self, ANCESTRY};
use crate::stored::Stores;
use crate::wal::{Lsn, SystemId, Timeline};

/// The former clusters, in the order in which the source left them.
#[derive(Clone, Default)]
pub struct Ancestry(pub Vec<FormerCluster>);

/// A position of a former cluster, in the terms of the present one.
#[derive(Debug, PartialEq, Eq)]
pub struct Carried {
    pub timeline: Timeline,
    pub lsn: Lsn,
    /// It lay on an abandoned timeline, and was moved back to the fork.
    pub was_past_fork: bool,
}

impl Ancestry {
    pub fn load(dir: &SourceDir) -> disk::Result<Self> {
        let stored = ANCESTRY.load_as::<Vec<stored::FormerCluster>, _>(&dir.ancestry())?;
        Ok(Self(stored.unwrap_or_default()))
    }

    pub fn save(&self, dir: &SourceDir) -> disk::Result<()> {
        ANCESTRY.save(&dir.ancestry(), &Vec::<stored::FormerCluster>::of(&self.0))
    }

    /// Adds the cluster that the source leaves.
    pub fn push(&mut self, left: FormerCluster) {
        self.0.retain(|it| it.system_id != left.successor.0);
        self.0.push(left);
    }

    /// Returns the cluster that the present one was upgraded from, unless that was taken back to.
    pub fn just_upgraded_from(&self) -> Option<&FormerCluster> {
        self.0.last().filter(|it| !it.is_taken_back)
    }

    pub fn find(&self, system_id: SystemId) -> Option<&FormerCluster> {
        self.0.iter().find(|it| it.system_id == system_id)
    }

    /// Returns `None` unless `system_id` is a former cluster's.
    pub fn carry(&self, system_id: SystemId, timeline: Timeline, lsn: Lsn) -> Option<Carried> {
        let successor = |it: &&FormerCluster| self.find(it.successor.0);
        let line = std::iter::successors(Some(self.find(system_id)?), successor);
        let start = Carried {
            timeline,
            lsn,
            was_past_fork: false,
        };
        Some(line.take(self.0.len()).fold(start, |it, former| {
            let lsn = it.lsn.min(former.end);
            let fork = match former.history.end_of(it.timeline) {
                Some(switch) => switch.at,
                None if it.timeline == former.history.timeline() => Lsn::MAX,
                None => Lsn::ZERO,
            };
            Carried {
                timeline: former.successor.1,
                lsn: lsn.min(fork),
                was_past_fork: it.was_past_fork || lsn > fork,
            }
        }))
    }

    /// Returns the timeline that wrote `lsn`, counted on through all upgrades so that it never
    /// goes down. `present` is the history of the present cluster.
    pub fn continued_timeline(&self, lsn: Lsn, present: &TimelineHistory) -> Timeline {
        let writer = self.upgraded().find(|it| lsn < it.end);
        let history = writer.map_or(present, |it| &it.history);
        Timeline(history.timeline_at(lsn).0 + self.failovers_before(lsn))
    }

    /// Undoes [`Self::continued_timeline`]. Returns `None` for what a former cluster wrote.
    pub fn own_timeline(&self, continued: Timeline, lsn: Lsn) -> Option<Timeline> {
        let is_present = self.upgraded().all(|it| it.end <= lsn);
        is_present.then(|| Timeline(continued.0.saturating_sub(self.failovers_before(lsn))))
    }

    /// Counts the failovers of the clusters that had ended by `lsn`.
    fn failovers_before(&self, lsn: Lsn) -> u32 {
        let ended = self.upgraded().filter(|it| it.end <= lsn);
        ended.map(|it| it.history.timeline().0 - 1).sum()
    }

    fn upgraded(&self) -> impl Iterator<Item = &FormerCluster> {
        self.0.iter().filter(|it| !it.is_taken_back)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Cluster 1 failed over at 0/100 and ended at 0/200. Cluster 9 was adopted and taken back, and
    /// cluster 2 adopted.
    fn ancestry() -> Ancestry {
        let former = |id, history, successor: (u64, u32), is_taken_back| FormerCluster {
            system_id: SystemId(id),
            history,
            end: Lsn(0x200),
            successor: (SystemId(successor.0), Timeline(successor.1)),
            is_taken_back,
        };
        let second = TimelineHistory::parse(Timeline(2), b"1\t0/100\n").unwrap();
        let mut ancestry = Ancestry::default();
        ancestry.push(former(9, TimelineHistory::root(Timeline(1)), (1, 2), true));
        ancestry.push(former(1, second, (2, 1), false));
        ancestry
    }

    #[test]
    fn a_position_keeps_what_its_cluster_still_has() {
        let carry = |id, timeline, lsn| {
            let carried = ancestry().carry(SystemId(id), Timeline(timeline), Lsn(lsn));
            carried.map(|it| (it.timeline.0, it.lsn.0, it.was_past_fork))
        };
        assert_eq!(carry(1, 2, 0x180), Some((1, 0x180, false)));
        assert_eq!(carry(1, 1, 0x80), Some((1, 0x80, false)));
        assert_eq!(carry(1, 1, 0x180), Some((1, 0x100, true)));
        assert_eq!(carry(9, 1, 0x900), Some((1, 0x200, false)));
        assert_eq!(carry(3, 1, 0x80), None);
    }

    #[test]
    fn a_continued_timeline_never_goes_down() {
        let present = TimelineHistory::parse(Timeline(2), b"1\t0/400\n").unwrap();
        let lsns = [0x80, 0x180, 0x380, 0x480].map(Lsn);
        let continued = lsns.map(|lsn| ancestry().continued_timeline(lsn, &present));
        assert_eq!(continued, [1, 2, 2, 3].map(Timeline));
        let own = [1, 2, 3].map(|n| ancestry().own_timeline(continued[n], lsns[n]));
        assert_eq!(own, [None, Some(Timeline(1)), Some(Timeline(2))]);
    }
}
