//! A machine with neither namespaces nor Landlock.

use common::cause::UnfitCause;
use common::{Exit, Sandbox};
use gridlb_runner::{preflight, probe_sandbox};

use super::guest;
use crate::test_site::{TestSite, script};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![a_machine_that_cannot_confine_guests_starts_none];

fn a_machine_that_cannot_confine_guests_starts_none() {
    assert!(matches!(probe_sandbox(), Sandbox::None(_)));
    let (mut site, job) = (TestSite::new(), guest(script(""), &[]));
    let verdict = preflight(&site.dirs, &job.spec, None, job.confinement.as_deref());
    assert!(matches!(verdict, Err(UnfitCause::NoSandbox(_))));
    assert!(matches!(site.run(&job).exit, Exit::NotStarted(_)));
}
