//! Asks `nvidia-smi` about the machine's GPUs, in a way that one broken GPU does not hide the others.
//!
//! When a GPU has fallen off the bus, newer drivers print an error line among the other GPUs' rows, and may exit
//! with 0. Older ones print only the error, but still answer a question about one healthy GPU.

use std::io;
use std::path::Path;
use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};

/// `nvidia-smi` takes seconds to wake idle GPUs, and hangs on a broken one.
const QUERY_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_OUTPUT_BYTES: u64 = 4 << 20;
/// A process that is stuck in the driver cannot be killed. Once there are this many, no more are started.
const MAX_STUCK: usize = 64;
/// The most characters that are kept of a program's name or an error.
const MAX_TEXT_CHARS: usize = 120;
/// WSL puts its copy on the `PATH` of shells, but not of services.
const WSL_PROGRAM: &str = "/usr/lib/wsl/lib/nvidia-smi";

static STUCK: AtomicUsize = AtomicUsize::new(0);

/// What one run of `nvidia-smi` gave. It can have both rows and a fault.
#[derive(Debug, PartialEq)]
pub struct Answer<T> {
    pub rows: Vec<T>,
    pub fault: Option<Fault>,
}

/// Why an answer may be incomplete.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Fault {
    #[error("it is not installed")]
    NotInstalled,
    #[error("it does not answer")]
    Timeout,
    #[error("{0}")]
    Error(String),
}

/// A GPU that works.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GpuRow {
    pub index: u32,
    pub uuid: String,
}

/// A process that has a compute context on a GPU.
#[derive(Clone, Debug, PartialEq)]
pub struct ProcessRow {
    pub gpu_uuid: String,
    pub pid: Option<i32>,
    pub memory_bytes: Option<u64>,
    /// The program's name without its directory and arguments.
    pub program: Option<String>,
}

/// Lists all GPUs, or the one with this index.
pub async fn gpus(only: Option<u32>) -> Answer<GpuRow> {
    query("--query-gpu=index,uuid", only, GpuRow::parse).await
}

/// Lists the processes on all GPUs, or on the one with this index.
pub async fn processes(only: Option<u32>) -> Answer<ProcessRow> {
    query("--query-compute-apps=gpu_uuid,pid,used_memory,process_name", only, ProcessRow::parse).await
}

impl GpuRow {
    fn parse(line: &str) -> Option<Self> {
        let (index, uuid) = line.split_once(", ")?;
        Some(Self { index: index.parse().ok()?, uuid: uuid.starts_with("GPU-").then(|| uuid.into())? })
    }
}

impl ProcessRow {
    /// A value that is unknown is in brackets, such as `[N/A]`. The name comes last, because it may have commas.
    fn parse(line: &str) -> Option<Self> {
        let mut fields = line.splitn(4, ',').map(str::trim);
        let gpu_uuid = fields.next().filter(|uuid| uuid.starts_with("GPU-") || uuid.starts_with("MIG-"))?;
        let pid = fields.next()?.parse().ok();
        let mib = fields.next().and_then(|memory| memory.trim_end_matches(" MiB").parse::<u32>().ok());
        let command = fields.next().filter(|command| !command.starts_with('['));
        let program = command.and_then(|command| command.split(" -").next()?.rsplit('/').next());
        Some(Self {
            gpu_uuid: gpu_uuid.into(),
            pid,
            memory_bytes: mib.map(|mib| u64::from(mib) << 20),
            program: program.map(printable).filter(|program| !program.is_empty()),
        })
    }
}

/// Makes text from another program fit for one line of a log or a table.
pub fn printable(text: &str) -> String {
    text.trim().chars().filter(|c| !c.is_control()).take(MAX_TEXT_CHARS).collect()
}

async fn query<T>(fields: &str, only: Option<u32>, parse: fn(&str) -> Option<T>) -> Answer<T> {
    match run(fields, only).await {
        Ok((text, failure)) => read_answer(&text, failure, parse),
        Err(fault) => Answer { rows: Vec::new(), fault: Some(fault) },
    }
}

/// `nvidia-smi` writes its errors among the rows.
fn read_answer<T>(text: &str, failure: Option<String>, parse: fn(&str) -> Option<T>) -> Answer<T> {
    let (mut rows, mut error) = (Vec::new(), None);
    for line in text.lines().map(str::trim) {
        if let Some(row) = parse(line) {
            rows.push(row);
        } else if !line.is_empty() && !line.starts_with("WARNING") && !line.starts_with("No running") {
            error.get_or_insert_with(|| printable(line));
        }
    }
    Answer { rows, fault: error.or(failure).map(Fault::Error) }
}

/// Returns the output, and the exit status if that is a failure.
async fn run(fields: &str, only: Option<u32>) -> Result<(String, Option<String>), Fault> {
    if STUCK.load(Ordering::Relaxed) >= MAX_STUCK {
        return Err(Fault::Timeout);
    }
    let mut command = Command::new(if Path::new(WSL_PROGRAM).exists() { WSL_PROGRAM } else { "nvidia-smi" });
    command.args([fields, "--format=csv,noheader"]);
    if let Some(index) = only {
        command.args(["-i", &index.to_string()]);
    }
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
    let mut child = command.spawn().map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => Fault::NotInstalled,
        _ => Fault::Error(error.to_string()),
    })?;
    if let Ok(output) = tokio::time::timeout(QUERY_TIMEOUT, output_of(&mut child)).await {
        return output.map_err(|error| Fault::Error(error.to_string()));
    }
    STUCK.fetch_add(1, Ordering::Relaxed);
    tokio::spawn(async move {
        let _ = child.kill().await;
        STUCK.fetch_sub(1, Ordering::Relaxed);
    });
    Err(Fault::Timeout)
}

async fn output_of(child: &mut Child) -> io::Result<(String, Option<String>)> {
    let mut output = Vec::new();
    if let Some(stdout) = child.stdout.take() {
        stdout.take(MAX_OUTPUT_BYTES).read_to_end(&mut output).await?;
    }
    let status = child.wait().await?;
    Ok((String::from_utf8_lossy(&output).into_owned(), (!status.success()).then(|| status.to_string())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_among_the_rows_is_a_fault_and_leaves_the_rows() {
        for error in [
            "Unable to determine the device handle for GPU1: 0000:0A:00.0: Unknown Error",
            "1, [GPU is lost]",
        ] {
            let answer = read_answer(&format!("0, GPU-a\n{error}\n\n2, GPU-c\n"), None, GpuRow::parse);
            assert_eq!(answer.rows.iter().map(|row| row.index).collect::<Vec<_>>(), [0, 2]);
            assert_eq!(answer.fault, Some(Fault::Error(error.into())));
        }
        let warned = "0, GPU-a\nWARNING: infoROM is corrupted at gpu 0000:03:00.0\n";
        assert_eq!(read_answer(warned, None, GpuRow::parse).fault, None);
    }

    #[test]
    fn a_process_is_named_by_its_program_alone_and_unknown_values_are_left_out() {
        let row = ProcessRow::parse("GPU-a, 7, 60 MiB, /opt/My Apps/chr\u{1b}ome --flags=a,b --dir=/tmp/x");
        let expected = ProcessRow {
            gpu_uuid: "GPU-a".into(),
            pid: Some(7),
            memory_bytes: Some(60 << 20),
            program: Some("chrome".into()),
        };
        assert_eq!(row, Some(expected));
        let hidden = ProcessRow::parse("GPU-a, [N/A], [N/A], [Not Found]").unwrap();
        assert_eq!((hidden.pid, hidden.memory_bytes, hidden.program), (None, None, None));
    }
}
