//! The system calls that have no safe wrapper.

use std::os::fd::AsRawFd;
use std::{io, mem};

use rustix::net::{AddressFamily, SocketType, socket};
use rustix::thread::{UnshareFlags, unshare_unsafe};

pub fn unshare_network() -> io::Result<()> {
    // SAFETY: only unsharing the table of descriptors is unsafe.
    Ok(unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?)
}

pub fn bring_up_loopback() -> io::Result<()> {
    let handle = socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: `ifreq` holds only integers.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
    // SAFETY: the request is live, and of the type that this call takes.
    let result = unsafe { libc::ioctl(handle.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
