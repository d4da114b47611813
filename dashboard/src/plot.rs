//! Charts as SVG. Their size follows their width, and not the length of the run.

use std::ops::Range;

use plotters::prelude::*;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::history::{Point, mean};

/// Plotters rounds to whole units, so there are this many to a pixel.
const SCALE: u32 = 4;
const PIXELS_PER_BUCKET: u32 = 3;
/// A line of no more values, such as one of evaluations, has dots and is not smoothed.
const FEW: usize = 16;
/// Reads well on both light and dark.
const GRID: RGBAColor = RGBAColor(128, 134, 148, 0.2);

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Layout {
    width: u16,
    height: u16,
    /// The first and the last step.
    from: u32,
    to: u32,
    /// From 0 to 1.
    smoothing: f64,
    stacked: bool,
    percent: bool,
}

/// The values of neighbouring steps.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Bucket {
    step: i64,
    /// The first and the last that it covers.
    steps: [u32; 2],
    mean: f64,
    /// The standard error, of a lone value that has one.
    error: Option<f32>,
    low: f64,
    high: f64,
}

pub(crate) struct Line {
    color: RGBColor,
    buckets: Vec<Bucket>,
}

/// The first and the last step, the mean of their values, and its error.
type Shown = (u32, u32, f32, Option<f32>);

#[derive(Serialize)]
pub(crate) struct Chart {
    svg: String,
    /// Where the first and the last step lie, as shares of the width.
    edges: [f64; 2],
    /// Each line's, unsmoothed.
    points: Vec<Vec<Shown>>,
}

impl Layout {
    pub(crate) fn line(
        &self,
        series: &[Point],
        errors: &[Point],
        [red, green, blue]: [u8; 3],
    ) -> Line {
        let series = &series[..series.partition_point(|point| point.step <= self.to)];
        let series = &series[series.partition_point(|point| point.step < self.from)..];
        let room = (self.size().0 / PIXELS_PER_BUCKET).max(1);
        // Buckets begin at multiples of their width, so that new steps do not stir the old ones.
        let steps = self.to.saturating_sub(self.from).div_ceil(room).max(1);
        let bucket = |points: &[Point]| {
            let steps = [points[0].step, points[points.len() - 1].step];
            let error_at = |point: &Point| {
                let at = errors.binary_search_by_key(&point.step, |error| error.step).ok()?;
                Some(errors[at].value)
            };
            let ends = |sign: f64| {
                points.iter().map(move |it| {
                    f64::from(it.value) + sign * f64::from(error_at(it).unwrap_or(0.0))
                })
            };
            Bucket {
                step: steps[0].midpoint(steps[1]).into(),
                steps,
                mean: mean(points),
                error: error_at(&points[0]).filter(|_| points.len() == 1),
                low: ends(-1.0).fold(f64::INFINITY, f64::min),
                high: ends(1.0).fold(f64::NEG_INFINITY, f64::max),
            }
        };
        let (mut buckets, mut rest) = (Vec::new(), series);
        while let Some(first) = rest.first() {
            let (own, later) =
                rest.split_at(rest.partition_point(|p| p.step / steps == first.step / steps));
            buckets.push(bucket(own));
            rest = later;
        }
        Line { color: RGBColor(red, green, blue), buckets }
    }

    fn size(&self) -> (u32, u32) {
        (self.width.clamp(160, 4000).into(), self.height.clamp(80, 2000).into())
    }

    pub(crate) fn draw(&self, mut lines: Vec<Line>) -> Result<Chart, Error> {
        let shown = |b: &Bucket| (b.steps[0], b.steps[1], b.mean as f32, b.error);
        let values = |line: &Line| line.buckets.iter().map(shown).collect();
        let points = lines.iter().map(values).collect();
        if self.stacked {
            stack(&mut lines);
        }
        let mut svg = String::new();
        let edges =
            self.paint(&lines, &mut svg).map_err(|error| Error::Chart(error.to_string()))?;
        Ok(Chart { svg, edges, points })
    }

    fn paint(
        &self,
        lines: &[Line],
        svg: &mut String,
    ) -> Result<[f64; 2], DrawingAreaErrorKind<std::io::Error>> {
        let (width, height) = self.size();
        let area =
            SVGBackend::with_string(svg, (width * SCALE, height * SCALE)).into_drawing_area();
        let steps = i64::from(self.from)..i64::from(self.to).max(i64::from(self.from) + 1);
        let values = self.range(lines);
        let span = values.end - values.start;
        let mut chart = ChartBuilder::on(&area)
            .margin_top(8 * SCALE)
            .margin_right(14 * SCALE)
            .x_label_area_size(22 * SCALE)
            .y_label_area_size(48 * SCALE)
            .build_cartesian_2d(steps, values)?;
        chart
            .configure_mesh()
            .disable_x_mesh()
            .max_light_lines(0)
            .bold_line_style(GRID.stroke_width(SCALE))
            .axis_style(TRANSPARENT)
            .set_all_tick_mark_size(4 * SCALE)
            .x_labels((width / 55).min(11) as usize)
            .y_labels((height / 32).clamp(3, 8) as usize)
            .x_label_formatter(&|&step| label(step as f64, 1.0))
            .y_label_formatter(&|&value| match self.percent {
                true => label(100.0 * value, 100.0 * span) + "%",
                false => label(value, span),
            })
            .draw()?;
        let plot = chart.plotting_area();
        for Line { color, buckets } in lines {
            let along = |value: fn(&Bucket) -> f64| buckets.iter().map(move |b| (b.step, value(b)));
            let band = Vec::from_iter(along(|b| b.high).chain(along(|b| b.low).rev()));
            if self.stacked {
                plot.draw(&Polygon::new(band, color.mix(0.75)))?;
                continue;
            }
            if buckets.iter().any(|bucket| bucket.low < bucket.high) {
                plot.draw(&Polygon::new(band, color.mix(0.16)))?;
            } else {
                let raw = Vec::from_iter(along(|b| b.mean));
                plot.draw(&PathElement::new(raw, color.mix(0.28).stroke_width(SCALE)))?;
            }
            plot.draw(&PathElement::new(self.smooth(buckets), color.stroke_width(2 * SCALE)))?;
            for at in along(|b| b.mean).filter(|_| buckets.len() <= FEW) {
                plot.draw(&Circle::new(at, 3 * SCALE, color.filled()))?;
            }
        }
        let across = plot.get_pixel_range().0;
        area.present()?;
        Ok([across.start, across.end].map(|x| f64::from(x) / f64::from(width * SCALE)))
    }

    /// Never empty, nor so narrow that ticks cannot be told apart.
    fn range(&self, lines: &[Line]) -> Range<f64> {
        let buckets = || lines.iter().flat_map(|line| &line.buckets);
        let low = buckets().map(|bucket| bucket.low).reduce(f64::min).unwrap_or(0.0);
        let high = buckets().map(|bucket| bucket.high).reduce(f64::max).unwrap_or(0.0);
        let size = low.abs().max(high.abs());
        if size < 1e-13 {
            return 0.0..1.0;
        }
        let margin = if high - low < 1e-3 * size { 0.1 * size } else { 0.05 * (high - low) };
        let start = if low >= 0.0 { (low - margin).max(0.0) } else { low - margin };
        let end =
            if self.percent && high <= 1.0 { (high + margin).min(1.0) } else { high + margin };
        start..end
    }

    /// A moving mean that looks both ways, so that it does not lag.
    fn smooth(&self, buckets: &[Bucket]) -> Vec<(i64, f64)> {
        let share = if buckets.len() > FEW { self.smoothing.clamp(0.0, 1.0) / 12.0 } else { 0.0 };
        let reach = (share * buckets.len() as f64).ceil() as usize;
        let smoothed = |(at, bucket): (usize, &Bucket)| {
            let near = at.saturating_sub(reach)..buckets.len().min(at + reach + 1);
            let weight = |other: usize| (reach + 1 - at.abs_diff(other)) as f64;
            let sum: f64 = near.clone().map(|other| weight(other) * buckets[other].mean).sum();
            (bucket.step, sum / near.map(weight).sum::<f64>())
        };
        buckets.iter().enumerate().map(smoothed).collect()
    }
}

/// Makes each line a band that lies on those before it.
fn stack(lines: &mut [Line]) {
    let mut tops = std::collections::BTreeMap::new();
    for bucket in lines.iter_mut().flat_map(|line| &mut line.buckets) {
        let top = tops.entry(bucket.step).or_insert(0.0);
        (bucket.low, bucket.high) = (*top, *top + bucket.mean.max(0.0));
        *top = bucket.high;
    }
}

/// A tick of an axis that covers `span`.
fn label(value: f64, span: f64) -> String {
    // Rounding to five digits clears the dust that sums of ticks gather.
    let round = |value: f64| format!("{value:.4e}").parse().unwrap_or(value);
    match value.abs() {
        size if size < 1e-6 * span => "0".into(),
        size if !(1e-3..1e9).contains(&size) => format!("{:e}", round(value)),
        1e4.. if value % 1e5 == 0.0 && value.abs() >= 1e6 => format!("{}M", value / 1e6),
        1e4.. if value % 100.0 == 0.0 => format!("{}k", value / 1e3),
        1e4.. => format!("{value:.0}"),
        _ => round(value).to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAYOUT: Layout = Layout {
        width: 300,
        height: 200,
        from: 0,
        to: 99_999,
        smoothing: 0.5,
        stacked: false,
        percent: false,
    };

    fn series(value: impl Fn(u32) -> f32) -> Vec<Point> {
        (0..100_000).map(|step| Point { step, value: value(step) }).collect()
    }

    #[test]
    fn a_long_run_is_thinned_and_a_spike_still_shows() {
        let series = series(|step| if step == 5_432 { 1001.0 } else { 1.0 });
        let line = LAYOUT.line(&series, &[], [0; 3]);
        assert_eq!(line.buckets.len(), 100);
        let Bucket { steps, mean, low, high, .. } = line.buckets[5];
        assert_eq!((steps, mean, low, high), ([5_000, 5_999], 2.0, 1.0, 1001.0));
        let zoomed = Layout { from: 5_431, to: 5_433, ..LAYOUT };
        let chart = zoomed.draw(vec![zoomed.line(&series, &[], [0; 3])]).unwrap();
        assert_eq!(chart.points[0][1..], [(5_432, 5_432, 1001.0, None), (5_433, 5_433, 1.0, None)]);
    }

    #[test]
    fn any_values_and_any_layout_give_a_small_chart() {
        let upside_down = Layout { from: 9, to: 2, smoothing: 9.0, ..Default::default() };
        let stacked = Layout { stacked: true, percent: true, to: u32::MAX, ..LAYOUT };
        for size in [0.0, 1.0, -1.0, 1e-30, 1e-12, f32::MAX, f32::MIN] {
            for series in [series(|_| size), series(|step| size * (step % 2) as f32), Vec::new()] {
                for layout in [LAYOUT, upside_down, stacked] {
                    let svg = layout.draw(vec![layout.line(&series, &[], [0; 3])]).unwrap().svg;
                    assert!(
                        svg.len() < 12_000 && svg.ends_with("</svg>\n") && !svg.contains("NaN")
                    );
                }
            }
        }
    }

    #[test]
    fn ticks_are_short() {
        let ticks = [0.1 + 0.2, -1e-17, 2.5e-7, 1500.0, 20_000.0, 99_951.0, 2.5e6];
        let labels = ticks.map(|tick| label(tick, 1e-3));
        assert_eq!(labels, ["0.3", "0", "2.5e-7", "1500", "20k", "99951", "2.5M"]);
    }
}
