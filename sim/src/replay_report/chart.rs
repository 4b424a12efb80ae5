//! Draws the sites' load under each policy, and below them the policies' waits.

use std::io;

use plotters::coord::Shift;
use plotters::prelude::*;

use super::policy_name;
use super::timeline::{LoadTimeline, STEPS, TimeAxis};
use crate::replay::{GridModel, ReplayPolicy, ReplaySchedule};

const WIDTH: u32 = 1000;
pub const LEGEND_WIDTH: u32 = 190;
pub const PANEL_HEIGHT: u32 = 250;
pub const FONT: &str = "sans-serif";
/// Okabe and Ito's palette, which colour-blind readers can tell apart. Its yellow is left out, as too faint on
/// white.
pub const COLOURS: [RGBColor; 6] = [
    RGBColor(213, 94, 0),
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(230, 159, 0),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
];

/// A part of an SVG page to draw in.
pub type SvgArea<'a> = DrawingArea<SVGBackend<'a>, Shift>;
/// The result of a call to the plotting library.
pub type DrawResult = Result<(), DrawingAreaErrorKind<io::Error>>;

/// One plot of values over time.
struct TimePanel {
    title: String,
    measure: &'static str,
    scale: VerticalScale,
    lines: Vec<ChartLine>,
}

#[derive(Clone, Copy)]
enum VerticalScale {
    Percent,
    /// A logarithmic scale between two powers of ten. Lower values are drawn on the axis.
    Decades {
        lowest: i32,
        highest: i32,
    },
}

struct ChartLine {
    name: String,
    style: ShapeStyle,
    values: [Option<f64>; STEPS],
}

/// Returns the chart as an SVG document.
pub fn draw(grid: &GridModel, schedules: &[(ReplayPolicy, ReplaySchedule)]) -> io::Result<String> {
    let time_axis = TimeAxis::covering(grid, schedules.iter().map(|(_, schedule)| schedule));
    let timelines: Vec<_> = schedules
        .iter()
        .map(|(policy, schedule)| (*policy, LoadTimeline::new(grid, schedule, time_axis)))
        .collect();
    let mut panels: Vec<_> =
        timelines.iter().map(|(policy, timeline)| load(grid, *policy, timeline)).collect();
    panels.push(waits(&timelines));
    let mut svg = String::new();
    draw_panels(&mut svg, &panels, time_axis).map_err(io::Error::other)?;
    Ok(svg)
}

fn load(grid: &GridModel, policy: ReplayPolicy, timeline: &LoadTimeline) -> TimePanel {
    let loads: Vec<(String, [f64; STEPS])> = if grid.sites.len() <= COLOURS.len() {
        grid.sites.iter().map(|site| site.name.to_string()).zip(timeline.sites.iter().copied()).collect()
    } else {
        let quantiles = [("90th percentile site", 0.9), ("median site", 0.5), ("10th percentile site", 0.1)];
        quantiles.map(|(name, share)| (name.into(), timeline.quantile(share))).into()
    };
    let line = |((name, loads), colour): ((String, [f64; STEPS]), RGBColor)| ChartLine {
        name,
        style: colour.stroke_width(1),
        values: loads.map(Some),
    };
    let mut lines: Vec<ChartLine> = loads.into_iter().zip(COLOURS).map(line).collect();
    lines.push(ChartLine {
        name: "whole grid".into(),
        style: BLACK.stroke_width(2),
        values: timeline.grid.map(Some),
    });
    TimePanel {
        title: format!("Load: {}", policy_name(policy)),
        measure: "cores in use (%)",
        scale: VerticalScale::Percent,
        lines,
    }
}

fn waits(timelines: &[(ReplayPolicy, LoadTimeline)]) -> TimePanel {
    let line = |(policy, timeline): &(ReplayPolicy, LoadTimeline)| {
        let colour = match policy {
            ReplayPolicy::Isolated => COLOURS[0],
            ReplayPolicy::Published => COLOURS[2],
            ReplayPolicy::Default => COLOURS[1],
        };
        ChartLine { name: policy_name(*policy).into(), style: colour.stroke_width(2), values: timeline.waits }
    };
    let lines: Vec<ChartLine> = timelines.iter().map(line).collect();
    let longest = lines.iter().flat_map(|line| line.values).flatten().fold(1.0, f64::max);
    let highest = longest.log10().ceil() as i32;
    TimePanel {
        title: "Mean wait, by time of submission".into(),
        measure: "wait (s, log scale)",
        scale: VerticalScale::Decades { lowest: (highest - 3).min(0), highest },
        lines,
    }
}

fn draw_panels(svg: &mut String, panels: &[TimePanel], time_axis: TimeAxis) -> DrawResult {
    let page = SVGBackend::with_string(svg, (WIDTH, PANEL_HEIGHT * panels.len() as u32)).into_drawing_area();
    page.fill(&WHITE)?;
    for (area, panel) in page.split_evenly((panels.len(), 1)).iter().zip(panels) {
        let (plot, legend) = area.split_horizontally(WIDTH - LEGEND_WIDTH);
        draw_plot(&plot, panel, time_axis)?;
        draw_legend(&legend, panel.lines.iter().map(|line| (line.name.as_str(), line.style)))?;
    }
    page.present()
}

fn draw_plot(area: &SvgArea, panel: &TimePanel, time_axis: TimeAxis) -> DrawResult {
    let units = [("days", 86_400.0), ("hours", 3600.0), ("minutes", 60.0)];
    let (unit, seconds) =
        units.into_iter().find(|unit| time_axis.seconds >= 3.0 * unit.1).unwrap_or(("seconds", 1.0));
    let end = time_axis.seconds / seconds;
    let (range, ticks) = match panel.scale {
        VerticalScale::Percent => (0.0..100.0, 6),
        VerticalScale::Decades { lowest, highest } => {
            (lowest.into()..highest.into(), (highest - lowest + 1) as usize)
        }
    };
    let mut chart = ChartBuilder::on(area)
        .caption(&panel.title, (FONT, 20))
        .margin(10)
        .x_label_area_size(42)
        .y_label_area_size(80)
        .build_cartesian_2d(0.0..end, range)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.1))
        .label_style((FONT, 15))
        .x_desc(format!("{unit} since the first job was submitted"))
        .x_label_formatter(&|time| ((time * 1000.0).round() / 1000.0).to_string())
        .y_desc(panel.measure)
        .y_labels(ticks)
        .y_label_formatter(&|&height| panel.scale.label(height))
        .draw()?;
    for line in &panel.lines {
        let points = line.values.iter().enumerate().filter_map(|(step, value)| {
            Some(((step as f64 + 0.5) / STEPS as f64 * end, panel.scale.height((*value)?)))
        });
        // Where few steps have a value, a line alone may not show.
        let dot = if points.clone().count() < STEPS / 10 { 3 } else { 0 };
        chart.draw_series(LineSeries::new(points, line.style).point_size(dot))?;
    }
    Ok(())
}

pub fn draw_legend<'a>(area: &SvgArea, lines: impl Iterator<Item = (&'a str, ShapeStyle)>) -> DrawResult {
    for ((name, style), y) in lines.zip((50..).step_by(20)) {
        area.draw(&PathElement::new([(4, y), (26, y)], style.stroke_width(3)))?;
        let name = if name.len() > 20 { format!("{name:.19}…") } else { name.into() };
        area.draw(&Text::new(name, (32, y - 5), (FONT, 15)))?;
    }
    Ok(())
}

impl VerticalScale {
    fn height(self, value: f64) -> f64 {
        match self {
            Self::Percent => value,
            Self::Decades { lowest, .. } => value.log10().max(lowest.into()),
        }
    }

    fn label(self, height: f64) -> String {
        match self {
            Self::Percent => format!("{height:.0}"),
            Self::Decades { lowest, .. } => {
                let power = height.round() as i32;
                let bound = if power == lowest { "≤ " } else { "" };
                format!("{bound}{:.*}", (-power).max(0) as usize, 10f64.powi(power))
            }
        }
    }
}
