//! Formats the results of `gridlb sim --experiment` as tables.

use std::array;

use sim::experiment::{BudgetPoint, BudgetResults, ConfidenceInterval, FitRuleStats, ReservationResults};

use super::{CommandOutput, table};

impl CommandOutput for ReservationResults {
    fn lines(&self) -> Vec<String> {
        let title = format!(
            "Means of {} seeds, with 95% intervals. Each rule gets the same {} requests at each point.",
            self.seeds, self.requests
        );
        let overall = self.overall.iter().map(|it| {
            let mark = if it.fit == self.default { " (default)" } else { "" };
            let ConfidenceInterval { mean, ci95 } = it.over_first_fit;
            let gain = format!("{mean:+.2}±{ci95:.2}");
            [
                format!("{}{mark}", it.fit),
                show(it.accepted_pct, 1),
                gain,
                show(it.utilisation_pct, 1),
                show(it.slowdown, 2),
            ]
        });
        let overall = table::render(
            ["ALL POINTS", "ACCEPTED %", "OVER FIRST-FIT", "UTILISATION %", "SLOWDOWN"],
            overall,
        );
        let by_point = |title, decimals, of: fn(&FitRuleStats) -> ConfidenceInterval| {
            let rows = self.points.iter().map(|point| {
                (
                    format!("{} {}", point.axis.name(), point.value),
                    point.fits.map(|it| show(of(&it), decimals)),
                )
            });
            cross_table::<6, 7>(title, self.overall.map(|it| it.fit.to_string().to_uppercase()), rows)
        };
        let tables = [
            vec![title],
            by_point("ACCEPTED %", 1, |it| it.accepted_pct),
            by_point("UTILISATION %", 1, |it| it.utilisation_pct),
            by_point("SLOWDOWN", 2, |it| it.slowdown),
            overall,
        ];
        tables.join(&String::new())
    }
}

impl CommandOutput for BudgetResults {
    fn lines(&self) -> Vec<String> {
        let title = format!(
            "One job among bidders, by its budget. Means of {} seeds, with 95% intervals.",
            self.seeds
        );
        let by_point = |title, of: fn(&BudgetPoint) -> ConfidenceInterval| {
            let rows = self.rows().iter();
            let rows =
                rows.map(|row| (format!("{} users", row[0].users), row.each_ref().map(|it| show(of(it), 1))));
            cross_table::<5, 6>(title, self.rows()[0].each_ref().map(|it| it.budget.to_string()), rows)
        };
        let steps = |of: fn(&BudgetPoint) -> Option<ConfidenceInterval>, sign: f64| {
            let steps = || self.points.iter().filter_map(of);
            format!(
                "{} of {} steps",
                steps().filter(|step| step.mean * sign > step.ci95).count(),
                steps().count()
            )
        };
        let most = self.points.iter().map(|it| it.most_rounds).max().unwrap_or(0);
        let findings = vec![
            format!(
                "More budget shortens the run in {}, beyond the interval.",
                steps(|it| it.from_less_budget_s, -1.0)
            ),
            format!("One more user lengthens it in {}.", steps(|it| it.from_fewer_users_s, 1.0)),
            format!("No game took more than {most} rounds to come within 0.1% of its equilibrium."),
        ];
        let tables = [
            vec![title],
            by_point("RUN TIME, S", |it| it.run_s),
            by_point("CREDITS SPENT", |it| it.spent),
            by_point("ROUNDS", |it| it.rounds),
            findings,
        ];
        tables.join(&String::new())
    }
}

fn show(ConfidenceInterval { mean, ci95 }: ConfidenceInterval, decimals: usize) -> String {
    format!("{mean:.decimals$}±{ci95:.decimals$}")
}

/// Each row has a title and `N` cells, which makes `ALL` columns.
fn cross_table<const N: usize, const ALL: usize>(
    corner: &str,
    header: [String; N],
    rows: impl Iterator<Item = (String, [String; N])>,
) -> Vec<String> {
    let join = |(title, cells): (String, [String; N])| -> [String; ALL] {
        array::from_fn(|column| column.checked_sub(1).map_or(&title, |at| &cells[at]).clone())
    };
    table::render(join((corner.into(), header)).each_ref().map(String::as_str), rows.map(join))
}
