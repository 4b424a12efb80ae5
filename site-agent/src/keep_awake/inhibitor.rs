//! Holds one lock against sleep, through a program that keeps it for as long as a command runs.
//!
//! The command is `cat`, on a pipe from the agent. It ends when the pipe closes, so no lock outlives the agent, even
//! one that is killed.

use std::io;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};

/// How long the program may take to get the lock, or to let go of it.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// A lock that has been granted.
pub struct Inhibitor(Child);

impl Inhibitor {
    /// Runs `program` with these options. An error has the first line of its complaint.
    pub async fn take(program: &Path, options: &[&str]) -> io::Result<Self> {
        let mut command = Command::new(program);
        command.args(options).arg("cat").current_dir("/").kill_on_drop(true);
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let confirmed = tokio::time::timeout(ANSWER_TIMEOUT, Self::confirm(child)).await;
        confirmed.map_err(|_| io::Error::other("there was no answer"))?
    }

    /// The command starts only once the lock is held, so its echo proves that.
    async fn confirm(mut child: Child) -> io::Result<Self> {
        if let (Some(stdin), Some(stdout)) = (&mut child.stdin, &mut child.stdout)
            && stdin.write_all(b"\n").await.is_ok()
            && stdout.read_u8().await.is_ok()
        {
            return Ok(Self(child));
        }
        let output = child.wait_with_output().await?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        Err(io::Error::other(complaint.trim().lines().next().map_or(output.status.to_string(), Into::into)))
    }

    pub async fn release(mut self) {
        // Waiting closes the pipe first. A program that outlasts that is killed when it is dropped.
        let _ = tokio::time::timeout(ANSWER_TIMEOUT, self.0.wait()).await;
    }
}
