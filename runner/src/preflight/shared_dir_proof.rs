//! Proves that two sites see the same directory: the origin leaves a token in it, and the other site looks for that.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use uuid::Uuid;

use super::read_start;
use crate::{Account, check_mounts};

/// Leaves a token in `dir`. A site that can read it there shares the directory with this one.
pub fn write_proof(dir: &Path, proof: Uuid, account: Option<&Account>) -> io::Result<()> {
    check_mounts(dir)?;
    Account::act(account, || {
        let mut file = match File::create_new(proof_path(dir, proof)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists && holds_proof(dir, proof) => {
                return Ok(());
            }
            other => other?,
        };
        // Guests run as another account, whatever the umask. Some file systems have no modes.
        let _ = file.set_permissions(Permissions::from_mode(0o644));
        file.write_all(proof.to_string().as_bytes())
    })?
}

/// Deletes the token, and succeeds if it is already gone.
pub fn remove_proof(dir: &Path, proof: Uuid, account: Option<&Account>) -> io::Result<()> {
    check_mounts(dir)?;
    match Account::act(account, || fs::remove_file(proof_path(dir, proof)))? {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

fn proof_path(dir: &Path, proof: Uuid) -> PathBuf {
    dir.join(format!(".gridlb-{proof}"))
}

pub(super) fn holds_proof(dir: &Path, proof: Uuid) -> bool {
    read_start(&proof_path(dir, proof)).is_ok_and(|text| text == proof.to_string())
}
