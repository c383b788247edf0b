//! The cap on what an edge sends.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

/// Below this, one message of WAL could take longer than the receiver waits for it.
const SLOWEST: f64 = 128_000.0 / 8.0;
/// The longest that one write occupies the link, and the most unused time that is made up for.
const TURN: Duration = Duration::from_millis(20);

/// Other links get a turn this often however busy the live stream is, so that none falls silent.
const LONGEST_YIELD: Duration = Duration::from_millis(400);
/// One that the others have left no such turn for this long takes one anyway.
const STARVED: Duration = Duration::from_secs(2);

/// Bytes a second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate(f64);

impl FromStr for Rate {
    type Err = Error;

    /// Bits count in thousands, as links are sold, and bytes in 1024s, as other sizes here do.
    /// `Mb` could be meant as either, and is refused.
    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let text = text.trim().trim_end_matches("/s");
            let (number, unit) = text.split_at(text.find(char::is_alphabetic)?);
            let lower = unit.to_lowercase();
            let bits = (["bit", "bits", "bps"].into_iter()).find_map(|it| lower.strip_suffix(it));
            let (prefix, base, bytes) = match bits.filter(|_| !unit.ends_with("Bps")) {
                Some(prefix) => (prefix, 1000_f64, 0.125),
                None if unit.ends_with('B') => (lower.trim_end_matches(['i', 'b']), 1024.0, 1.0),
                None => return None,
            };
            let power = ["", "k", "m", "g"].iter().position(|&it| it == prefix)?;
            let rate = number.trim().parse::<f64>().ok()? * base.powi(power as i32) * bytes;
            rate.is_finite().then_some(rate)
        };
        let rate = parse().context("write a rate with its unit, such as 1.5Mbit or 200kB")?;
        ensure!(rate >= SLOWEST, "the lowest rate is 128kbit");
        Ok(Self(rate))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Priority {
    Live,
    Bulk,
}

/// Shares a [`Rate`] among links, which take turns in the order in which they ask. While the live
/// stream is waiting for turns, the others hardly ask.
#[derive(Clone)]
pub struct RateLimiter {
    rate: Rate,
    turns: Arc<Mutex<Turns>>,
}

/// When the last turn ends, the live stream's last, and the last of any other link.
struct Turns {
    any: Instant,
    live: Instant,
    bulk: Instant,
}

impl RateLimiter {
    pub fn new(rate: Rate) -> Self {
        let [any, live, bulk] = [Instant::now(); 3];
        let turns = Arc::new(Mutex::new(Turns { any, live, bulk }));
        Self { rate, turns }
    }

    /// Waits for a turn, and returns how many of the `wanted` bytes may be written in it.
    pub async fn admit(&self, wanted: usize, priority: Priority) -> usize {
        let asked = Instant::now();
        loop {
            let (start, granted) = self.reserve(wanted, priority, asked, Instant::now());
            if start > Instant::now() {
                sleep_until(start).await;
            }
            if granted > 0 {
                return granted;
            }
        }
    }

    /// Returns when a turn starts and its size, or else when to ask again and zero.
    fn reserve(
        &self,
        wanted: usize,
        priority: Priority,
        asked: Instant,
        now: Instant,
    ) -> (Instant, usize) {
        let mut turns = self.turns.lock();
        let yields_until = turns
            .live
            .min(turns.bulk + LONGEST_YIELD)
            .min(asked + STARVED);
        if priority == Priority::Bulk && now < yields_until {
            return (yields_until, 0);
        }
        let granted = wanted.min((self.rate.0 * TURN.as_secs_f64()) as usize);
        let start = turns.any.max(now.checked_sub(TURN).unwrap_or(now));
        turns.any = start + Duration::from_secs_f64(granted as f64 / self.rate.0);
        match priority {
            Priority::Live => turns.live = turns.any,
            Priority::Bulk => turns.bulk = turns.any,
        }
        (start, granted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_says_whether_it_is_bits_or_bytes() {
        for text in [
            "2.048Mbit",
            "2048 kbit/s",
            "2048Kbps",
            "250kB",
            "250 KiB/s",
            "256000B",
        ] {
            assert_eq!(text.parse::<Rate>().unwrap(), Rate(256_000.0), "{text}");
        }
        for text in [
            "2", "2M", "2Mb", "2MBps", "Mbit", "-2Mbit", "64kbit", "2 Tbit", "",
        ] {
            assert!(text.parse::<Rate>().is_err(), "{text}");
        }
    }

    #[test]
    fn links_share_the_rate_and_an_idle_hour_earns_no_burst() {
        let first = RateLimiter::new(Rate(100_000.0));
        let second = first.clone();
        let now = Instant::now() + Duration::from_secs(3600);
        let turns = [&first, &second].into_iter().cycle();
        let turns = turns.map(|limiter| limiter.reserve(usize::MAX, Priority::Bulk, now, now));
        let in_a_second = turns.take_while(|&(start, _)| start < now + Duration::from_secs(1));
        assert_eq!(in_a_second.map(|(_, bytes)| bytes).sum::<usize>(), 102_000);
    }

    #[test]
    fn a_busy_live_stream_leaves_others_a_twentieth() {
        let limiter = RateLimiter::new(Rate(100_000.0));
        let began = Instant::now();
        // For each link: its priority, when it began to wait, when it asks next, and its bytes.
        let mut links = [Priority::Live, Priority::Bulk].map(|it| (it, began, began, 0));
        while let Some((priority, asked, now, sent)) = links.iter_mut().min_by_key(|it| it.2)
            && *now < began + Duration::from_secs(10)
        {
            let (start, granted) = limiter.reserve(usize::MAX, *priority, *asked, *now);
            (*now, *sent) = (start.max(*now), *sent + granted);
            *asked = if granted > 0 { *now } else { *asked };
        }
        let [live, bulk] = links.map(|it| it.3);
        assert!(
            live > 940_000 && (40_000..60_000).contains(&bulk),
            "{live} {bulk}"
        );
    }
}
