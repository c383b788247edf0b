//! Saying once what is the same on many sources.

use std::collections::BTreeMap;

use super::report::{CopyProgress, bytes, seconds};

/// Fewer sources than this are each named with their own message.
const MANY: usize = 3;

/// Sources that have the same to say, and what the first of them says.
pub struct Alike<'a, T> {
    pub sources: Vec<&'a str>,
    pub item: T,
}

/// Groups the sources' items whose `text` differs only in the source's name, addresses, positions
/// and counts. An item of no source stays alone. The order is that of the groups' first items.
pub fn group<'a, T>(
    items: impl IntoIterator<Item = (Option<&'a str>, T)>,
    text: impl Fn(&T) -> String,
) -> Vec<Alike<'a, T>> {
    let key = |source: Option<&str>, item: &T| Some(blur(&text(item), source?));
    let items: Vec<_> = (items.into_iter())
        .map(|(source, item)| (key(source, &item), source, item))
        .collect();
    let mut sources_by_key = BTreeMap::<String, Vec<&str>>::new();
    for (key, source, _) in &items {
        if let Some((key, source)) = key.clone().zip(*source) {
            sources_by_key.entry(key).or_default().push(source);
        }
    }
    // A source with two such items would lose one of them.
    sources_by_key.retain(|_, all| all.len() >= MANY && all.windows(2).all(|it| it[0] != it[1]));
    let alike = |(key, source, item): (Option<String>, Option<&'a str>, T)| {
        let sources = match key.and_then(|key| sources_by_key.get(&key)) {
            Some(all) if all.first().copied() != source => return None,
            Some(all) => all.clone(),
            None => Vec::from_iter(source),
        };
        Some(Alike { sources, item })
    };
    items.into_iter().filter_map(alike).collect()
}

impl<T> Alike<'_, T> {
    /// Returns the line that names the other sources, if there are any.
    pub fn others(&self) -> Option<String> {
        let others = self.sources.get(1..).filter(|it| !it.is_empty())?;
        Some(format!(
            "the same on {} more: {}",
            others.len(),
            others.join(", ")
        ))
    }
}

fn blur(text: &str, source: &str) -> String {
    let is_own = |word: &str| {
        let bare = word.trim_matches(|it: char| !it.is_alphanumeric());
        let is_place = bare.contains([':', '/']) && bare.contains(|it: char| it.is_ascii_digit());
        is_place || bare.parse::<f64>().is_ok() || names(word, source)
    };
    let words = text.split_whitespace();
    Vec::from_iter(words.map(|word| if is_own(word) { "_" } else { word })).join(" ")
}

/// Whether `word` has `source` in it as more than a part of another name.
fn names(word: &str, source: &str) -> bool {
    word.match_indices(source).any(|(at, _)| {
        !word[..at].ends_with(char::is_alphanumeric)
            && !word[at + source.len()..].starts_with(char::is_alphanumeric)
    })
}

/// Returns a line for each target that is copying, given the copies of all its sources.
pub fn copies<'a>(all: impl IntoIterator<Item = (&'a str, CopyProgress)>) -> String {
    let mut by_target = BTreeMap::<_, Vec<_>>::new();
    for (target, copy) in all {
        by_target.entry(target).or_default().push(copy);
    }
    by_target.retain(|_, all| all.iter().any(|it| it.total_bytes > 0 || it.queued));
    let line = |(target, copies): (&str, Vec<CopyProgress>)| {
        let sum = |part: fn(&CopyProgress) -> u64| copies.iter().map(part).sum::<u64>();
        let (queued, rate) = (sum(|it| it.queued.into()), sum(|it| it.bytes_per_second));
        let left = sum(|it| it.total_bytes.saturating_sub(it.done_bytes));
        let estimate = match rate {
            0 => String::new(),
            _ => format!(
                ", about {} at {}/s",
                seconds(left as f64 / rate as f64),
                bytes(rate)
            ),
        };
        let copying = copies.len() as u64 - queued;
        format!(
            "Target {target}: sources copying: {copying}, queued: {queued}; {} to go{estimate}.\n",
            bytes(left)
        )
    };
    by_target.into_iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_differs_in_its_place_is_grouped() {
        let items = [
            ("a", "cannot reach a.example:5432 at 0/1A; use --source a"),
            ("a", "table t1 differs"),
            ("b", "cannot reach 10.0.0.2:5432 at 2/FF; use --source b"),
            ("b", "table t2 differs"),
            ("c", "cannot reach c.example:5433 at 0/3; use --source c"),
            ("c", "table t1 differs"),
        ];
        let groups = group(items.map(|(source, it)| (Some(source), it)), |it| {
            it.to_string()
        });
        let sources = Vec::from_iter(groups.iter().map(|it| it.sources.concat()));
        assert_eq!(sources, ["abc", "a", "b", "c"]);
        assert_eq!(groups[0].others().unwrap(), "the same on 2 more: b, c");
    }

    #[test]
    fn the_estimate_covers_the_queue() {
        let copy = |queued, done_bytes, bytes_per_second| CopyProgress {
            queued,
            done_bytes,
            total_bytes: 600,
            bytes_per_second,
        };
        let all = [("cir", copy(false, 200, 10)), ("cir", copy(true, 0, 0))];
        let expected =
            "Target cir: sources copying: 1, queued: 1; 1000 B to go, about 100 s at 10 B/s.\n";
        assert_eq!(copies(all), expected);
    }
}
