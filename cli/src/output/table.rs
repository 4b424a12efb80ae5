//! Lays out tables in aligned columns that fit the terminal.

use console::{Alignment, Term, measure_text_width, pad_str, style, truncate_str};

const GAP: &str = "  ";
/// A column is not cut below this width, where it would say nothing.
const MIN_COLUMN_WIDTH: usize = 8;

/// Cells may be styled, so users' text must already be clean. A column with no text is left out, and so is
/// a table with no rows. In a pipe nothing is cut.
pub fn render<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Vec<String> {
    let max_width = Term::stdout().size_checked().map_or(usize::MAX, |(_, columns)| columns.into());
    render_within(max_width, header, rows.into_iter().collect())
}

fn render_within<const N: usize>(
    max_width: usize,
    header: [&str; N],
    mut rows: Vec<[String; N]>,
) -> Vec<String> {
    if rows.is_empty() {
        return Vec::new();
    }
    let shown: Vec<usize> = (0..N).filter(|&column| rows.iter().any(|row| !row[column].is_empty())).collect();
    rows.insert(0, header.map(|title| style(title).bold().to_string()));
    let widest = |&column: &usize| rows.iter().map(|row| measure_text_width(&row[column])).max().unwrap_or(0);
    let mut widths: Vec<usize> = shown.iter().map(widest).collect();

    // The first column is spared, because it holds what the next command needs: an id or a name.
    while widths.iter().map(|width| width + GAP.len()).sum::<usize>() > max_width.saturating_add(GAP.len())
        && let Some(width) = widths.iter_mut().skip(1).filter(|width| **width > MIN_COLUMN_WIDTH).max()
    {
        *width -= 1;
    }
    let line = |row: &[String; N]| {
        let cells = shown.iter().zip(&widths);
        let cells = cells.map(|(&column, &width)| {
            pad_str(&cut(&row[column], width), width, Alignment::Left, None).into_owned()
        });
        cut(cells.collect::<Vec<_>>().join(GAP).trim_end(), max_width)
    };
    rows.iter().map(line).collect()
}

fn cut(text: &str, width: usize) -> String {
    if measure_text_width(text) <= width { text.into() } else { truncate_str(text, width, "…").into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(max_width: usize) -> Vec<String> {
        let rows =
            [["lab-1", "", "a rather long name", "ok"], ["lab-10", "", "日本語のとても長い名前", "ok"]];
        let lines = render_within(
            max_width,
            ["ID", "NOTE", "NAME", "STATE"],
            rows.map(|row| row.map(Into::into)).into(),
        );
        lines.iter().map(|line| console::strip_ansi_codes(line).into()).collect()
    }

    #[test]
    fn the_widest_column_gives_way_and_empty_ones_go() {
        assert_eq!(lines(26)[..2], ["ID      NAME         STATE", "lab-1   a rather l…  ok"]);
    }

    #[test]
    fn no_line_is_ever_wider_than_the_terminal() {
        for max_width in 1..50 {
            assert!(lines(max_width).iter().all(|line| measure_text_width(line) <= max_width), "{max_width}");
        }
    }
}
