//! Tells a guest's programs, through its variables, how to do without what a plain sandbox lacks.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Open MPI opens files in `/dev/shm` with flags that the filter does not pick out, and hangs when it is refused.
const SHARED_MEMORY_VARIABLES: [&str; 4] = [
    "OMPI_MCA_btl_sm_backing_directory",
    "OMPI_MCA_btl_vader_backing_directory",
    "OMPI_MCA_osc_rdma_backing_directory",
    "OMPI_MCA_osc_sm_backing_directory",
];

/// `env` holds entries of the form `NAME=VALUE`, and `tmpdir` is the guest's own.
pub(crate) fn adapt_environment(env: &mut Vec<CString>, tmpdir: &Path) {
    // This makes glibc's resolver use TCP.
    set(env, "RES_OPTIONS", |given| given.map_or(b"use-vc".into(), |given| [given, b" use-vc"].concat()));
    for name in SHARED_MEMORY_VARIABLES {
        set(env, name, |_| tmpdir.as_os_str().as_bytes().into());
    }
}

/// `value` is given the job's own value, if it has one.
fn set(env: &mut Vec<CString>, name: &str, value: impl Fn(Option<&[u8]>) -> Vec<u8>) {
    let start = [name.as_bytes(), b"="].concat();
    let given = env.extract_if(.., |entry| entry.to_bytes().starts_with(&start)).last();
    let value = value(given.as_ref().map(|entry| &entry.to_bytes()[start.len()..]));
    env.extend(CString::new([start, value].concat()));
}
