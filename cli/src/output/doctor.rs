//! Formats the findings of `gridlb doctor` as text.

use api::{Checkup, Severity};
use console::style;

use super::{CommandOutput, text};

impl CommandOutput for Checkup {
    fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for finding in &self.findings {
            let label = match finding.severity {
                Severity::Problem => style("problem").red(),
                Severity::Warning => style("warning").yellow(),
                Severity::Ok => style("ok").green(),
            };
            lines.push(format!("{label:<7}  {}", text::escape_controls(&finding.summary)));
            if let Some(fix) = &finding.fix {
                lines.push(format!("{:<7}  fix: {}", "", text::escape_controls(fix)));
            }
            if let Some(command) = &finding.command {
                lines.push(format!("{:<7}    {}", "", text::escape_controls(command)));
            }
        }
        lines
    }
}
