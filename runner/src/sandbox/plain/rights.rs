//! Gives the supervisor's thread a guest's rights, where the keeper is root and the guest is not.

use rustix::io::Errno;
use rustix::process::{geteuid, getuid};
use rustix::thread::set_thread_res_uid;

use crate::Account;

/// The account whose effective ids the calling thread has taken. It keeps them from one call to the next.
#[derive(Default)]
pub(super) struct ThreadRights(Option<Account>);

impl ThreadRights {
    /// `None` stands for the keeper's own account. After an error, the thread must do nothing for the guest.
    pub fn assume(&mut self, account: Option<&Account>) -> Result<(), Errno> {
        if self.0.as_ref() == account && account.is_none_or(|account| !account.is_other()) {
            return Ok(());
        }
        set_thread_res_uid(None, getuid(), None)?;
        self.0 = account.cloned();
        account.map_or(Ok(()), Account::assume).map_err(|_| Errno::PERM)
    }
}

/// Does one step with the keeper's own rights.
pub(super) fn as_keeper<T>(step: impl FnOnce() -> Result<T, Errno>) -> Result<T, Errno> {
    let (keeper, guest) = (getuid(), geteuid());
    if keeper == guest {
        return step();
    }
    set_thread_res_uid(None, keeper, None)?;
    let result = step();
    set_thread_res_uid(None, guest, None).and(result)
}
