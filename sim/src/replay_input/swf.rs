//! Reads the Standard Workload Format, plain or gzipped, a line at a time.

use std::io::{BufRead, BufReader, Read};
use std::iter::Sum;
use std::path::Path;
use std::time::Duration;

use flate2::bufread::MultiGzDecoder;
use serde::Serialize;

use super::ReplayInputError;
use super::limits::{self, InputTotals};
use crate::replay::TraceJob;

const FIELDS: usize = 18;
/// The fields up to the last one that is used. Some traces have words in those that follow.
const FIELD_NAMES: [&str; 12] = [
    "job number",
    "submit time",
    "wait",
    "run time",
    "processors",
    "CPU time",
    "memory",
    "processors requested",
    "time requested",
    "memory requested",
    "status",
    "user",
];
const UNKNOWN_USER: u32 = u32::MAX;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// What is wrong with one line of a trace.
#[derive(Debug, thiserror::Error)]
enum TraceLineError {
    #[error("cannot read on: {0}: check that the file is whole")]
    Unreadable(std::io::Error),
    #[error("the line is over {} KiB: give an SWF trace, with one job a line", limits::LINE_BYTES >> 10)]
    TooLong,
    #[error("this is not plain text: give an SWF trace in ASCII or UTF-8, gzipped or not")]
    NotText,
    #[error("a line ends in a carriage return alone: save the file with LF or CRLF line ends")]
    BareCarriageReturn,
    #[error(
        "field {field} ({name}) is \"{word:.40}\", which is not a number: write numbers with spaces between them, \
         or start a comment with ';'"
    )]
    NotANumber { field: usize, name: &'static str, word: String },
    #[error("the record has {0} of SWF's {FIELDS} fields: write -1 for each that is unknown")]
    TooFewFields(usize),
    #[error("the {name} is over {most_seconds} s: check that it is in seconds")]
    TimeTooLarge { name: &'static str, most_seconds: u64 },
    #[error("the {name} is {number:?}: write a whole number from 0 to {most}")]
    NotWhole { name: &'static str, number: f64, most: u64 },
    #[error(transparent)]
    TotalExceeded(#[from] limits::TotalExceeded),
}

/// Counts the records of a trace that lacked a field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct MissingTraceFields {
    pub skipped_no_run_time: u64,
    pub skipped_no_width: u64,
    pub skipped_no_submit_time: u64,
    /// Records with no estimate are not skipped.
    pub no_estimate: u64,
}

impl MissingTraceFields {
    pub fn skipped(&self) -> u64 {
        self.skipped_no_run_time + self.skipped_no_width + self.skipped_no_submit_time
    }
}

impl<'a> Sum<&'a Self> for MissingTraceFields {
    fn sum<I: Iterator<Item = &'a Self>>(all: I) -> Self {
        all.fold(Self::default(), |a, b| Self {
            skipped_no_run_time: a.skipped_no_run_time + b.skipped_no_run_time,
            skipped_no_width: a.skipped_no_width + b.skipped_no_width,
            skipped_no_submit_time: a.skipped_no_submit_time + b.skipped_no_submit_time,
            no_estimate: a.no_estimate + b.no_estimate,
        })
    }
}

/// Reads a whole trace. `path` is used only in errors.
pub(super) fn read(
    path: &Path,
    source: impl Read,
    totals: &mut InputTotals,
) -> Result<(Vec<TraceJob>, MissingTraceFields), ReplayInputError> {
    let mut source = BufReader::new(source);
    if source.fill_buf().is_ok_and(|start| start.starts_with(&GZIP_MAGIC)) {
        read_lines(path, BufReader::new(MultiGzDecoder::new(source)), totals)
    } else {
        read_lines(path, source, totals)
    }
}

fn read_lines(
    path: &Path,
    mut source: impl BufRead,
    totals: &mut InputTotals,
) -> Result<(Vec<TraceJob>, MissingTraceFields), ReplayInputError> {
    let mut jobs = Vec::new();
    let mut missing = MissingTraceFields::default();
    let mut bytes = Vec::new();
    for line in 1.. {
        let error_at = |problem: TraceLineError| ReplayInputError::Line {
            path: path.into(),
            line,
            problem: problem.to_string(),
        };
        bytes.clear();
        let length = match source.by_ref().take(limits::LINE_BYTES + 1).read_until(b'\n', &mut bytes) {
            Ok(0) => break,
            Ok(length) => length as u64,
            Err(error) => return Err(error_at(TraceLineError::Unreadable(error))),
        };
        if length > limits::LINE_BYTES {
            return Err(error_at(TraceLineError::TooLong));
        }
        totals.add_line(length).map_err(|error| error_at(error.into()))?;
        if let Some(job) = record(&String::from_utf8_lossy(&bytes), &mut missing).map_err(error_at)? {
            totals.add_jobs(1).map_err(|error| error_at(error.into()))?;
            jobs.push(job);
        }
    }
    Ok((jobs, missing))
}

/// Parses one line. Returns `None` for a comment, a blank line or a record that is skipped.
fn record(line: &str, missing: &mut MissingTraceFields) -> Result<Option<TraceJob>, TraceLineError> {
    let line = line.trim_start_matches('\u{feff}').trim();
    if line.contains('\0') {
        return Err(TraceLineError::NotText);
    }
    // Otherwise a whole file would pass for one comment, or for one job with extra columns.
    if line.contains('\r') {
        return Err(TraceLineError::BareCarriageReturn);
    }
    if line.is_empty() || line.starts_with([';', '#']) {
        return Ok(None);
    }
    let [number, submit, _, run, given, _, _, requested, estimate, _, _, user] = numbers(line)?;
    let cores = if given > 0.0 { given } else { requested };
    let skipped = if run <= 0.0 {
        &mut missing.skipped_no_run_time
    } else if cores <= 0.0 {
        &mut missing.skipped_no_width
    } else if submit < 0.0 {
        &mut missing.skipped_no_submit_time
    } else {
        missing.no_estimate += u64::from(estimate <= 0.0);
        let run = time("run time", run, limits::SPAN)?.max(Duration::from_millis(1));
        // Logs write "no limit" as a huge number.
        let estimate = time("estimate", estimate.clamp(0.0, limits::SPAN.as_secs_f64()), limits::SPAN)?;
        return Ok(Some(TraceJob {
            number: whole("job number", number, (1 << f64::MANTISSA_DIGITS) - 1)?,
            submit: time("submit time", submit, limits::CLOCK)?,
            run,
            estimate: (!estimate.is_zero()).then_some(estimate),
            cores: whole("width", cores, common::limits::CORES.into())? as u32,
            user: if user < 0.0 { UNKNOWN_USER } else { whole("user", user, u32::MAX.into())? as u32 },
            input: 0,
        }));
    };
    *skipped += 1;
    Ok(None)
}

fn numbers(line: &str) -> Result<[f64; FIELD_NAMES.len()], TraceLineError> {
    let mut numbers = [0.0; FIELD_NAMES.len()];
    let mut count = 0;
    for word in line.split_whitespace().take(FIELDS) {
        if let Some(&name) = FIELD_NAMES.get(count) {
            numbers[count] = match word.parse::<f64>() {
                Ok(number) if number.is_finite() => number,
                _ => return Err(TraceLineError::NotANumber { field: count + 1, name, word: word.into() }),
            };
        }
        count += 1;
    }
    if count < FIELDS {
        return Err(TraceLineError::TooFewFields(count));
    }
    Ok(numbers)
}

fn time(name: &'static str, seconds: f64, most: Duration) -> Result<Duration, TraceLineError> {
    if seconds > most.as_secs_f64() {
        return Err(TraceLineError::TimeTooLarge { name, most_seconds: most.as_secs() });
    }
    Ok(Duration::from_millis((seconds * 1000.0).round() as u64))
}

fn whole(name: &'static str, number: f64, most: u64) -> Result<u64, TraceLineError> {
    if number.fract() != 0.0 || !(0.0..=most as f64).contains(&number) {
        return Err(TraceLineError::NotWhole { name, number, most });
    }
    Ok(number as u64)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::Compression;
    use flate2::write::GzEncoder;

    use super::*;
    use crate::{ms, secs};

    const PLAIN: &str = "7 100 5 60 4 -1 -1 8 600 -1 1 3 -1 -1 -1 -1 -1 -1\n";

    fn parse(bytes: impl AsRef<[u8]>) -> Result<(Vec<TraceJob>, MissingTraceFields), String> {
        read("t.swf".as_ref(), bytes.as_ref(), &mut InputTotals::default()).map_err(|error| error.to_string())
    }

    /// Returns [`PLAIN`] with some fields changed. Fields count from 1.
    fn with(changes: &[(usize, &str)]) -> String {
        let mut fields: Vec<&str> = PLAIN.split_whitespace().collect();
        for &(field, value) in changes {
            fields[field - 1] = value;
        }
        fields.join(" ") + "\n"
    }

    fn job(changes: &[(usize, &str)]) -> TraceJob {
        parse(with(changes)).unwrap().0[0]
    }

    fn gzip(text: &str) -> Vec<u8> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(text.as_bytes()).unwrap();
        encoder.finish().unwrap()
    }

    #[test]
    fn each_field_comes_from_its_place() {
        let (submit, run, estimate) = (secs(100), secs(60), Some(secs(600)));
        assert_eq!(job(&[]), TraceJob { number: 7, submit, run, estimate, cores: 4, user: 3, input: 0 });
        assert_eq!(job(&[(5, "-1")]).cores, 8);
        assert_eq!(job(&[(8, "-1"), (6, "779.25"), (14, "a.out")]), job(&[]));
        assert_eq!(job(&[(2, "1700000000.5")]).submit, ms(1_700_000_000_500));
        assert_eq!(job(&[(12, "-1")]).user, UNKNOWN_USER);
    }

    #[test]
    fn an_estimate_is_read_as_it_was_given() {
        assert_eq!(
            ["-1", "0", "59"].map(|estimate| job(&[(9, estimate)]).estimate),
            [None, None, Some(secs(59))]
        );
        assert_eq!(job(&[(9, "2147483647")]).estimate, Some(limits::SPAN));
    }

    #[test]
    fn skipped_records_are_counted_by_reason() {
        let records: [&[_]; 5] =
            [&[(4, "-1")], &[(4, "0")], &[(5, "0"), (8, "-1")], &[(2, "-1")], &[(9, "-1")]];
        let (jobs, missing) = parse(records.map(with).concat()).unwrap();
        let expected = MissingTraceFields {
            skipped_no_run_time: 2,
            skipped_no_width: 1,
            skipped_no_submit_time: 1,
            no_estimate: 1,
        };
        assert_eq!((jobs.len(), missing), (1, expected));
    }

    #[test]
    fn headers_line_ends_and_extra_columns_change_nothing() {
        let header = b"\xef\xbb\xbf; MaxProcs: 1664 (72, 1368, 224)\r\n; Ume\xe5\r\n\r\n  \t\n ";
        let record = PLAIN.replace(' ', "\t").replace('\n', " 19 extra\r\n");
        assert_eq!(parse([header, record.as_bytes()].concat()), parse(PLAIN));
        assert_eq!(parse(format!("\u{feff}{}", PLAIN.trim())), parse(PLAIN));
    }

    #[test]
    fn every_member_of_a_gzip_file_is_read_and_a_cut_one_is_refused() {
        let both = [gzip(PLAIN), gzip(PLAIN)].concat();
        assert_eq!(parse(&both), parse(PLAIN.repeat(2)));
        assert!(parse(&both[..both.len() - 4]).unwrap_err().contains("check that the file is whole"));
    }

    #[test]
    fn a_bad_line_is_named() {
        let cases = [
            (with(&[(4, "1,5")]), "field 4 (run time) is \"1,5\""),
            (with(&[(2, "NaN")]), "field 2"),
            (with(&[(2, "1700000000000")]), "check that it is in seconds"),
            (with(&[(5, "2.5")]), "the width is 2.5"),
            (with(&[(5, "1000001")]), "to 1000000"),
            (with(&[(1, "-1")]), "the job number"),
            ("7 100 5 60\n".into(), "has 4 of"),
            (PLAIN.repeat(2).replace('\n', "\r"), "carriage return"),
            ("7\0 \0".into(), "not plain text"),
            (";".repeat(70_000), "over 64 KiB"),
        ];
        for (line, words) in cases {
            let error = parse(format!("; header\n{PLAIN}{line}")).unwrap_err();
            assert!(error.starts_with("t.swf, line 3: ") && error.contains(words), "{error}");
        }
    }
}
