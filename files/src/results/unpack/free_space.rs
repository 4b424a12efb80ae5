//! Keeps arriving results from taking the last of a disk, which the site's store may share.

use std::fs::File;
use std::io::{self, ErrorKind};

use crate::{RESERVE_BYTES, disk};

/// What a name, an inode and a last, partly used block take at most on common file systems.
pub(super) const ENTRY_BYTES: u64 = 8 << 10;
/// Others write to the disk too, so only the spare room divided by this is used before it is measured again.
const SPARE_SPACE_DIVISOR: u64 = 64;
const MAX_ALLOWANCE_BYTES: u64 = 16 << 20;

/// Checks, as files are written, that the disk keeps its reserve.
pub(super) struct FreeSpaceGuard<'a> {
    within: &'a File,
    /// What may be written before the next look at the disk.
    allowance: u64,
}

impl<'a> FreeSpaceGuard<'a> {
    pub fn new(within: &'a File) -> Self {
        Self { within, allowance: 0 }
    }

    /// Fails with [`ErrorKind::StorageFull`] unless `bytes` fit now.
    pub fn check(&mut self, bytes: u64) -> io::Result<()> {
        if bytes <= self.allowance {
            return Ok(());
        }
        let free = disk::free_bytes(self.within)?.unwrap_or(u64::MAX);
        let spare = free.saturating_sub(RESERVE_BYTES);
        if bytes > spare {
            let needed = bytes.saturating_add(RESERVE_BYTES).div_ceil(1 << 20);
            let message =
                format!("the results' disk needs {needed} MiB free and has {}: make room there", free >> 20);
            return Err(io::Error::new(ErrorKind::StorageFull, message));
        }
        self.allowance = (spare / SPARE_SPACE_DIVISOR).min(MAX_ALLOWANCE_BYTES);
        Ok(())
    }

    /// Checks that `bytes` fit, and counts them as written.
    pub fn take(&mut self, bytes: u64) -> io::Result<()> {
        self.check(bytes)?;
        self.allowance = self.allowance.saturating_sub(bytes);
        Ok(())
    }
}
