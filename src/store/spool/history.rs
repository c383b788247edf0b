//! Timeline histories: which timeline wrote each part of the WAL.

use std::sync::Arc;

use crate::wal::{Lsn, Timeline};

/// A timeline and its ancestors, as told by its history file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TimelineHistory {
    timeline: Timeline,
    /// Each ancestor and the position where it was left, oldest first.
    ancestors: Arc<[(Timeline, Lsn)]>,
    file: Arc<[u8]>,
}

/// The point where one timeline gives way to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Switch {
    pub at: Lsn,
    pub next: Timeline,
}

#[derive(Debug, thiserror::Error)]
#[error("expected an earlier timeline and the LSN where it ended")]
pub struct InvalidHistory {
    pub offset: usize,
}

impl TimelineHistory {
    /// A timeline with no known ancestors, as the first one is.
    pub fn root(timeline: Timeline) -> Self {
        let (ancestors, file) = Default::default();
        Self {
            timeline,
            ancestors,
            file,
        }
    }

    pub fn parse(timeline: Timeline, file: &[u8]) -> Result<Self, InvalidHistory> {
        let mut ancestors: Vec<(Timeline, Lsn)> = Vec::new();
        let mut offset = 0;
        for line in file.split_inclusive(|&byte| byte == b'\n') {
            let text = String::from_utf8_lossy(line);
            let mut words = text.split_whitespace();
            if let Some(first) = words.next().filter(|word| !word.starts_with('#')) {
                let parent = first.parse().ok().map(Timeline);
                let entry = parent.zip(words.next().and_then(|word| word.parse().ok()));
                let in_order = |&(parent, _): &(Timeline, Lsn)| {
                    parent < timeline && ancestors.last().is_none_or(|last| last.0 < parent)
                };
                ancestors.push(entry.filter(in_order).ok_or(InvalidHistory { offset })?);
            }
            offset += line.len();
        }
        Ok(Self {
            timeline,
            ancestors: ancestors.into(),
            file: file.into(),
        })
    }

    pub fn file_name(timeline: Timeline) -> String {
        format!("{:08X}.history", timeline.0)
    }

    pub fn timeline(&self) -> Timeline {
        self.timeline
    }

    /// Returns the history file, byte for byte. It is empty for a root.
    pub fn file(&self) -> &[u8] {
        &self.file
    }

    /// Whether `timeline` is this one or an ancestor.
    pub fn contains(&self, timeline: Timeline) -> bool {
        timeline == self.timeline || self.end_of(timeline).is_some()
    }

    /// Where the ancestor `timeline` was left, and for which.
    pub fn end_of(&self, timeline: Timeline) -> Option<Switch> {
        let mut rest = self.ancestors.iter().skip_while(|(it, _)| *it != timeline);
        let &(_, at) = rest.next()?;
        let next = rest.next().map_or(self.timeline, |&(next, _)| next);
        Some(Switch { at, next })
    }

    /// Returns the timeline that wrote the byte at `lsn`: the newest that began at or before it.
    pub fn timeline_at(&self, lsn: Lsn) -> Timeline {
        let later = self
            .ancestors
            .iter()
            .rev()
            .take_while(|(_, end)| lsn < *end);
        later.last().map_or(self.timeline, |&(it, _)| it)
    }

    /// Returns the first position at which the two histories hold different WAL, if there is one.
    pub fn fork_from(&self, other: &Self) -> Option<Lsn> {
        let switches = self.ancestors.iter().chain(other.ancestors.iter());
        let candidates = switches.map(|&(_, end)| end).chain([Lsn::ZERO]);
        candidates
            .filter(|&lsn| self.timeline_at(lsn) != other.timeline_at(lsn))
            .min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn history(timeline: u32, file: &str) -> TimelineHistory {
        TimelineHistory::parse(Timeline(timeline), file.as_bytes()).unwrap()
    }

    #[test]
    fn a_switch_point_belongs_to_the_new_timeline() {
        let third = history(3, "1\t0/100\tno target\n\n# note\n2\t0/200\tno target\n");
        let owners = [0xFF, 0x100, 0x1FF, 0x200].map(|lsn| third.timeline_at(Lsn(lsn)).0);
        assert_eq!(owners, [1, 2, 2, 3]);
        let (at, next) = (Lsn(0x100), Timeline(2));
        assert_eq!(third.end_of(Timeline(1)), Some(Switch { at, next }));
        assert_eq!(third.end_of(Timeline(3)), None);
    }

    #[test]
    fn histories_fork_where_the_first_of_them_leaves() {
        let first = TimelineHistory::root(Timeline(1));
        let second = history(2, "1\t0/100\n");
        let sibling = history(3, "1\t0/180\n");
        assert_eq!(first.fork_from(&second), Some(Lsn(0x100)));
        assert_eq!(sibling.fork_from(&second), Some(Lsn(0x100)));
        assert_eq!(second.fork_from(&second), None);
    }

    #[test]
    fn a_bad_line_is_located() {
        for bad in ["2\n", "x\t0/200\n", "1\t0/200\n", "3\t0/200\n"] {
            let file = format!("1\t0/100\n{bad}");
            let error = TimelineHistory::parse(Timeline(3), file.as_bytes()).unwrap_err();
            assert_eq!(error.offset, 8, "{bad}");
        }
    }
}
