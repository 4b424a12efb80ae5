//! Inputs that come within a request. They are written out, so that they are stored as any other input is.

use std::borrow::Cow;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use api::{InlineFile, ProblemKind};
use data_encoding::BASE64_MIME;
use runner::Account;
use scheduler::InputPath;

use crate::agent::Agent;
use crate::blocking;
use crate::ops::{Caller, RequestError, invalid};

/// A temporary folder with the files of one request. It is deleted when this is dropped.
pub struct UploadDir(PathBuf);

impl UploadDir {
    pub async fn write(
        agent: &Arc<Agent>,
        caller: Caller,
        files: Vec<InlineFile>,
    ) -> Result<(Self, Vec<InputPath>), RequestError> {
        let (agent, account) = (agent.clone(), agent.accounts.account(caller.uid).await);
        blocking(move || {
            let uploads = Self(agent.dir.new_upload(caller.uid).map_err(unwritten)?);
            // The files are named by number, so that no name that a client chose is ever opened.
            let each =
                files.into_iter().enumerate().map(|(at, file)| write(uploads.0.join(at.to_string()), file));
            let inputs =
                Account::act(account.as_ref(), || each.collect::<Result<_, _>>()).map_err(unwritten)??;
            Ok((uploads, inputs))
        })
        .await
    }
}

impl Drop for UploadDir {
    fn drop(&mut self) {
        let dir = std::mem::take(&mut self.0);
        tokio::task::spawn_blocking(|| fs::remove_dir_all(dir));
    }
}

/// The bytes of an inline file, decoded if they were sent in base64.
pub fn content(InlineFile { name, content, base64, .. }: &InlineFile) -> Result<Cow<'_, [u8]>, RequestError> {
    let bytes = content.as_bytes();
    let bytes = if *base64 { BASE64_MIME.decode(bytes).map(Cow::Owned) } else { Ok(bytes.into()) };
    bytes.map_err(|error| invalid(format!("the file {name:?} is not in base64 ({error}): encode it again")))
}

fn write(source: PathBuf, sent: InlineFile) -> Result<InputPath, RequestError> {
    let bytes = content(&sent)?;
    // The job's copy gets this mode. Here the folder keeps others out.
    let mode = Permissions::from_mode(if sent.executable { 0o755 } else { 0o644 });
    let mut file = File::create_new(&source).map_err(unwritten)?;
    file.write_all(&bytes).and_then(|()| file.set_permissions(mode)).map_err(unwritten)?;
    Ok(InputPath { source, name: sent.name })
}

fn unwritten(error: io::Error) -> RequestError {
    ProblemKind::Unavailable
        .because(format!("cannot store the job's files: {error}: free some space at the site"))
        .into()
}
