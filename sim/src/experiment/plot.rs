//! Draws means, with their intervals, in rows of panels that share a legend.

use std::io;

use plotters::prelude::*;

use super::ConfidenceInterval;
use crate::replay_report::chart::{
    COLOURS, DrawResult, FONT, LEGEND_WIDTH, PANEL_HEIGHT, SvgArea, draw_legend,
};

const PANEL_WIDTH: u32 = 340;
const TITLE_HEIGHT: u32 = 40;
/// Lines are this many ticks apart sideways, so that their intervals do not hide each other.
const LINE_OFFSET: f64 = 0.03;

/// One plot of means, each with a bar for its confidence interval.
pub struct IntervalPanel {
    pub x_label: &'static str,
    pub measure: &'static str,
    /// The labels on the x axis, which are evenly spaced.
    pub ticks: Vec<String>,
    /// The lines are in the legend's order, and each has a value for every tick.
    pub lines: Vec<Vec<ConfidenceInterval>>,
}

/// Returns an SVG document with the panels in rows of `columns`.
pub fn draw(title: &str, legend: &[String], columns: usize, panels: &[IntervalPanel]) -> io::Result<String> {
    let mut svg = String::new();
    let (width, rows) = (PANEL_WIDTH * columns as u32, panels.len().div_ceil(columns));
    let mut draw_page = || -> DrawResult {
        let size = (width + LEGEND_WIDTH, TITLE_HEIGHT + PANEL_HEIGHT * rows as u32);
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        page.draw(&Text::new(title, (20, 12), (FONT, 20)))?;
        let (plots, side) = page.split_horizontally(width);
        draw_legend(&side, legend.iter().map(String::as_str).zip(COLOURS.map(ShapeStyle::from)))?;
        let areas = plots.margin(TITLE_HEIGHT, 0, 0, 0).split_evenly((rows, columns));
        for (area, panel) in areas.iter().zip(panels) {
            draw_panel(area, panel)?;
        }
        page.present()
    };
    draw_page().map_err(io::Error::other)?;
    Ok(svg)
}

fn draw_panel(area: &SvgArea, panel: &IntervalPanel) -> DrawResult {
    let ends = panel.lines.iter().flatten().flat_map(|it| [it.mean - it.ci95, it.mean + it.ci95]);
    let (low, high) = ends.fold((f64::MAX, f64::MIN), |(low, high), end| (low.min(end), high.max(end)));
    let margin = ((high - low) * 0.05).max(0.01);
    let mut chart = ChartBuilder::on(area)
        .margin(10)
        .x_label_area_size(42)
        .y_label_area_size(58)
        .build_cartesian_2d(-0.3..panel.ticks.len() as f64 - 0.7, low - margin..high + margin)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.1))
        .label_style((FONT, 15))
        .x_desc(panel.x_label)
        .x_labels(panel.ticks.len())
        .x_label_formatter(&|tick| panel.ticks.get(tick.round() as usize).cloned().unwrap_or_default())
        .y_desc(panel.measure)
        .y_labels(7)
        .draw()?;
    for (number, (line, colour)) in panel.lines.iter().zip(COLOURS).enumerate() {
        let offset = LINE_OFFSET * (number as f64 - (panel.lines.len() - 1) as f64 / 2.0);
        let points = || line.iter().enumerate().map(|(tick, value)| (tick as f64 + offset, value));
        chart.draw_series(LineSeries::new(points().map(|(x, it)| (x, it.mean)), colour.stroke_width(2)))?;
        let bar = |(x, it): (f64, &ConfidenceInterval)| {
            PathElement::new([(x, it.mean - it.ci95), (x, it.mean + it.ci95)], colour)
        };
        chart.draw_series(points().map(bar))?;
    }
    Ok(())
}
