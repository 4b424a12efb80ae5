//! Keeps a token in an in-place job's directory, by which another site can tell that it sees the same directory.

use std::io;
use std::sync::Arc;

use common::{JobSpec, WorkingDirectory};

use crate::disk::fs_timeout;
use crate::users::AccountCache;

/// Writes and removes the tokens, as each job's user. A job that cannot move has none.
#[derive(Clone)]
pub struct SharedDirProofs {
    accounts: Arc<AccountCache>,
}

impl SharedDirProofs {
    pub fn new(accounts: &Arc<AccountCache>) -> Self {
        Self { accounts: accounts.clone() }
    }

    pub async fn write(&self, spec: &JobSpec) -> io::Result<()> {
        let WorkingDirectory::InPlace { dir, proof: Some(proof) } = spec.place.clone() else { return Ok(()) };
        let account = self.accounts.account(spec.user.uid).await;
        fs_timeout::brief(move || runner::write_proof(&dir, proof, account.as_ref())).await?
    }

    pub async fn remove(self, spec: Arc<JobSpec>) {
        let WorkingDirectory::InPlace { dir, proof: Some(proof) } = spec.place.clone() else { return };
        let account = self.accounts.account(spec.user.uid).await;
        let removal = fs_timeout::brief(move || runner::remove_proof(&dir, proof, account.as_ref()));
        if let Err(error) = removal.await.flatten() {
            tracing::debug!(%error, "cannot remove a job's token from its directory");
        }
    }
}
