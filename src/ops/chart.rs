//! Charts as inline SVG, which stretch to the box that the page gives them.

use super::report::{bytes, seconds};
use super::trend::{CHART_STEP, Point};

const HEIGHT: f64 = 100.0;
/// A chart spans the time that it has points for, and no less than this.
const FEWEST_STEPS: usize = 6;

#[derive(Clone, Copy)]
pub enum Series {
    Lag,
    Traffic,
}

impl Series {
    pub fn show(self, value: f64) -> String {
        match self {
            Self::Lag => seconds(value),
            Self::Traffic => format!("{}/s", bytes(value as u64)),
        }
    }

    pub fn latest(self, points: &[Point]) -> f64 {
        points.last().map_or(0.0, |point| self.of(point))
    }

    /// Draws the points, with the newest at the right edge.
    pub fn svg(self, points: &[Point]) -> String {
        let (top, width) = (self.scale_max(points), steps(points));
        let left = (width + 1 - points.len()).min(width);
        let corner =
            |(n, point)| format!("{},{:.0} ", left + n, HEIGHT * (1.0 - self.of(point) / top));
        let line: String = points.iter().enumerate().map(corner).collect();
        let (class, name) = match self {
            Self::Lag => ("lag", "lag"),
            Self::Traffic => ("wan", "WAN traffic"),
        };
        format!(
            "<svg class={class} role=img aria-label='{name}' viewBox='0 -4 {width} {}' preserveAspectRatio=none>\
             <polygon points='{left},{HEIGHT} {line}{width},{HEIGHT}'/><polyline points='{line}'/></svg>",
            HEIGHT + 8.0
        )
    }

    /// Draws the points with a title, the present value and the scales.
    pub fn figure(self, title: &str, now: f64, points: &[Point]) -> String {
        let span = seconds(CHART_STEP.as_secs_f64() * steps(points) as f64);
        format!(
            "<figure><figcaption><span>{title} <b>{}</b></span><small>last {span}, scale 0 to {}</small></figcaption>{}</figure>",
            self.show(now),
            self.show(self.scale_max(points)),
            self.svg(points)
        )
    }

    fn of(self, point: &Point) -> f64 {
        match self {
            Self::Lag => point.lag_seconds,
            Self::Traffic => point.bytes_per_second,
        }
    }

    /// Returns the top of the scale. It has a floor, so that small values look small.
    fn scale_max(self, points: &[Point]) -> f64 {
        let least = match self {
            Self::Lag => 10.0,
            Self::Traffic => 1024.0,
        };
        points.iter().map(|it| self.of(it)).fold(least, f64::max)
    }
}

fn steps(points: &[Point]) -> usize {
    points.len().saturating_sub(1).max(FEWEST_STEPS)
}
