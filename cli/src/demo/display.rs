//! What the demo shows as it goes: a live table in a terminal, and plain lines in a pipe.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use api::{JobRef, Role};
use console::{Term, style};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use super::grid::{DemoGrid, DemoSite};
use super::progress;
use crate::output::{OutputFormat, describe_counts, table};

const BAR_CELLS: usize = 16;

/// Prints the demo's progress.
pub struct DemoDisplay {
    term: Term,
    /// The live table, which is hidden unless `term` is a terminal.
    live: ProgressBar,
    began: Instant,
}

/// A site's role and load as it reports them, or `None` if its agent is down.
type RoleAndLoad = Option<(Role, f64)>;

impl DemoDisplay {
    pub fn new(format: OutputFormat) -> Self {
        let term = if format.json { Term::stderr() } else { Term::stdout() };
        let target = if format.json { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::stdout() };
        let live = ProgressBar::with_draw_target(None, target)
            .with_style(
                ProgressStyle::with_template("{msg}").unwrap_or_else(|_| ProgressStyle::default_spinner()),
            )
            .with_finish(ProgressFinish::AndClear);
        Self { term, live, began: Instant::now() }
    }

    pub fn say(&self, line: &str) {
        let line = format!("[{:4.1}s] {line}", self.began.elapsed().as_secs_f64());
        // With nobody reading, the demo still ends and tidies up as usual.
        let _ = self.live.suspend(|| self.term.write_line(&line));
    }

    pub async fn watch(&self, grid: &DemoGrid, id: &JobRef) -> Infallible {
        let pause = Duration::from_millis(if self.live.is_hidden() { 1000 } else { 200 });
        loop {
            tokio::time::sleep(pause).await;
            self.draw(grid, id).await;
        }
    }

    /// Shows the final roles, and leaves them on the screen.
    pub async fn finish(&self, grid: &DemoGrid, id: &JobRef) {
        self.draw(grid, id).await;
        let last = self.live.message();
        self.live.finish_and_clear();
        if !last.is_empty() {
            let _ = self.term.write_line(&last);
        }
    }

    async fn draw(&self, grid: &DemoGrid, id: &JobRef) {
        let counts = progress(grid, id, 0).await.map(|job| describe_counts(&job.counts)).unwrap_or_default();
        let mut rows = Vec::new();
        for site in &grid.sites {
            let status = site.client.status().await.ok();
            let row = status.and_then(|status| {
                Some((status.role, status.sites.iter().find(|own| own.name == site.name)?.load))
            });
            rows.push((site, row));
        }
        if self.live.is_hidden() {
            let sites: Vec<String> = rows.into_iter().map(plain).collect();
            self.say(&format!("{counts} | {}", sites.join(", ")));
        } else {
            let table = table::render(["SITE", "ROLE", "LOAD"], rows.into_iter().map(cells));
            self.live.set_message(format!("\nTasks: {counts}\n{}", table.join("\n")));
        }
    }
}

fn plain((site, row): (&DemoSite, RoleAndLoad)) -> String {
    match row {
        None => format!("{} down", site.name),
        Some((Role::Member, load)) => format!("{} {:.0}%", site.name, load * 100.0),
        Some((role, load)) => format!("{} ({role}) {:.0}%", site.name, load * 100.0),
    }
}

fn cells((site, row): (&DemoSite, RoleAndLoad)) -> [String; 3] {
    let Some((role, load)) = row else {
        return [site.name.to_string(), style("killed").red().to_string(), "-".into()];
    };
    let role = match role {
        Role::Master => style(role).green().bold(),
        Role::Backup => style(role).cyan(),
        Role::Member => style(role),
    };
    let full = ((load * BAR_CELLS as f64).round() as usize).min(BAR_CELLS);
    let bar = style(format!("{}{}", "█".repeat(full), "░".repeat(BAR_CELLS - full)));
    let bar = if load > 1.0 { bar.yellow() } else { bar };
    [site.name.to_string(), role.to_string(), format!("{:4.0}% {bar}", load * 100.0)]
}
