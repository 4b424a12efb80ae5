//! Finds the flags of the host's mounts that a user namespace may not change, and must therefore repeat.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rustix::fs::statvfs;
use rustix::mount::MountFlags;

use crate::hung_mounts::parse_mounts;

const OPTIONS: [(&[u8], MountFlags); 4] = [
    (b"ro", MountFlags::RDONLY),
    (b"nosuid", MountFlags::NOSUID),
    (b"nodev", MountFlags::NODEV),
    (b"noexec", MountFlags::NOEXEC),
];
// The flags of statvfs(3), which not every C library names.
const ST_NOATIME: u64 = 0x400;
const ST_NODIRATIME: u64 = 0x800;
const ST_RELATIME: u64 = 0x1000;

/// The mount points at or below `top`, each with the flags of the last mount on it.
///
/// They come from the table, since `statvfs` would set off an automounter, and wait for a server.
pub(super) fn mounts_within(table: &[u8], top: &Path) -> BTreeMap<PathBuf, MountFlags> {
    let mut mounts = BTreeMap::new();
    for line in table.split(|&byte| byte == b'\n') {
        if let Some((point, _)) = parse_mounts(line).next()
            && point.starts_with(top)
        {
            let options = line.split(|&byte| byte == b' ').nth(3).unwrap_or_default();
            let is_set = |name| options.split(|&byte| byte == b',').any(|option| option == name);
            let flags = OPTIONS.into_iter().filter(|&(name, _)| is_set(name)).map(|(_, flag)| flag);
            mounts.insert(point, flags.collect());
        }
    }
    mounts
}

/// The flags that give a new mount the same rule for access times as the one at `path`.
pub(super) fn access_time_flags(path: &Path) -> MountFlags {
    let present = statvfs(path).map_or(ST_RELATIME, |found| found.f_flag.bits());
    let mut flags = MountFlags::empty();
    flags.set(MountFlags::NOATIME, present & ST_NOATIME != 0);
    flags.set(MountFlags::NODIRATIME, present & ST_NODIRATIME != 0);
    flags.set(MountFlags::STRICTATIME, present & (ST_NOATIME | ST_RELATIME) == 0);
    flags
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_point_has_the_flags_of_its_last_mount() {
        let table = b"/dev/sda1 /opt ext4 rw,nodev,errors=remount-ro 0 0\n\
            auto.direct /opt/lab\\040apps autofs rw,noexec 0 0\n\
            nas:/apps /opt/lab\\040apps nfs4 ro,nosuid 0 0\n\
            /dev/sda2 /optional ext4 rw 0 0\n";
        let expected = [
            ("/opt".into(), MountFlags::NODEV),
            ("/opt/lab apps".into(), MountFlags::RDONLY | MountFlags::NOSUID),
        ];
        assert_eq!(mounts_within(table, "/opt".as_ref()), expected.into());
    }
}
