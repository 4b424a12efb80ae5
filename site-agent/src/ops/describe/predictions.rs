//! Predictions as users see them: in words, and as JSON fields.

use std::time::Duration;

use common::SiteName;
use scheduler::{MoveEstimate, StartForecast};

/// A longer wait is the scheduler's way of saying that it sees no end.
const ENDLESS: Duration = Duration::from_secs(100 * 366 * 24 * 3600);

/// A length of time as users read it.
pub fn show(span: Duration) -> String {
    api::duration::show(span.as_secs_f64())
}

/// The estimate of a move, as JSON fields.
pub fn fields(estimate: MoveEstimate) -> api::MoveTimeEstimates {
    api::MoveTimeEstimates {
        wait_seconds: estimate.wait.and_then(seconds),
        wait_is_guess: estimate.is_guess,
        run_here_seconds: estimate.runs.map(|(here, _)| here.as_secs_f64()),
        transfer_seconds: estimate.transfer.as_secs_f64(),
        wait_there_seconds: estimate.queue.as_secs_f64(),
        run_there_seconds: estimate.runs.map(|(_, there)| there.as_secs_f64()),
    }
}

/// Compares staying with moving, as in "wait 5.0s + run 2.0s = 7.0s here, against transfer 9.0s + run 1.0s = 10.0s
/// at b".
pub fn comparison(estimate: MoveEstimate, there: &SiteName) -> String {
    let sum = |parts: &[(&str, Option<Duration>)]| {
        let known: Vec<_> = parts.iter().filter_map(|&(name, span)| Some((name, span?))).collect();
        let terms: Vec<_> = known.iter().map(|&(name, span)| format!("{name} {}", show(span))).collect();
        let total = known.iter().fold(Duration::ZERO, |total, &(_, span)| total.saturating_add(span));
        terms.join(" + ") + &if known.len() > 1 { format!(" = {}", show(total)) } else { String::new() }
    };
    let (run_here, run_there) = estimate.runs.unzip();
    let queue = Some(estimate.queue).filter(|queue| !queue.is_zero());
    let abroad = format!(
        "{} at {there}",
        sum(&[("transfer", Some(estimate.transfer)), ("wait", queue), ("run", run_there)])
    );
    let guess = if estimate.is_guess { " (the wait is a guess)" } else { "" };
    let unknown = if estimate.runs.is_none() { ", with its run time unknown" } else { "" };
    match estimate.wait {
        None => format!("{abroad}{unknown}"),
        Some(wait) if wait >= ENDLESS => {
            format!("a wait with no end in sight here, against {abroad}{unknown}")
        }
        Some(wait) => format!(
            "{} here{guess}, against {abroad}{unknown}",
            sum(&[("wait", Some(wait)), ("run", run_here)])
        ),
    }
}

/// The forecast of a start, as JSON fields.
pub fn forecast_fields(forecast: StartForecast) -> api::Forecast {
    api::Forecast {
        tasks_ahead: forecast.ahead,
        wait_seconds: seconds(forecast.first),
        last_wait_seconds: seconds(forecast.last),
        is_guess: forecast.is_guess,
    }
}

/// The forecast of a start, in sentences.
pub fn start(StartForecast { ahead, first, last, is_guess, is_partial }: StartForecast) -> String {
    if is_partial && first < ENDLESS {
        return format!(
            "At least {ahead} waiting tasks are ahead of it. At a guess, those alone take {}.",
            show(first)
        );
    }
    let ahead = match ahead {
        0 => "No waiting task is".into(),
        1 => "1 waiting task is".into(),
        _ => format!("{ahead} waiting tasks are"),
    };
    let tail = if first < last && last < ENDLESS {
        format!(", and its last task in {}", show(last))
    } else {
        String::new()
    };
    let start = match is_guess {
        _ if first >= ENDLESS => {
            "Its start cannot be forecast, as what it needs is not held by any job".into()
        }
        false => format!("It should start here in {}{tail}", show(first)),
        true => format!(
            "At a guess it starts here in {}{tail}: tasks before it have no known length, or have overrun it",
            show(first)
        ),
    };
    format!("{ahead} ahead of it. {start}.")
}

fn seconds(wait: Duration) -> Option<f64> {
    (wait < ENDLESS).then_some(wait.as_secs_f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(wait: Option<Duration>, is_guess: bool, runs: Option<(u64, u64)>) -> String {
        let runs = runs.map(|(here, there)| (Duration::from_secs(here), Duration::from_secs(there)));
        comparison(
            MoveEstimate {
                wait,
                is_guess,
                transfer: Duration::from_secs(9),
                runs,
                ..MoveEstimate::default()
            },
            &"b".parse().unwrap(),
        )
    }

    #[test]
    fn a_comparison_adds_up_what_is_known_and_says_what_is_not() {
        let wait = Some(Duration::from_secs(5));
        assert_eq!(
            words(wait, false, Some((2, 1))),
            "wait 5.0s + run 2.0s = 7.0s here, against transfer 9.0s + run 1.0s = 10.0s at b"
        );
        assert_eq!(
            words(wait, true, None),
            "wait 5.0s here (the wait is a guess), against transfer 9.0s at b, with its run time unknown"
        );
        assert_eq!(words(None, false, Some((2, 1))), "transfer 9.0s + run 1.0s = 10.0s at b");
        assert!(words(Some(Duration::MAX), true, Some((2, 1))).starts_with("a wait with no end in sight"));
    }
}
