//! Runs a guest in a small world of network namespaces, which no packet can leave.
//!
//! Each test takes three processes. This one starts a second, which builds the `world` and runs its `servers`. That
//! starts a third, which becomes the `guest` and runs the test's function. Without root, `ip` or the tun driver the
//! tests are ignored.

mod connections;
mod guest;
mod names;
mod proxy;
mod servers;
mod walls;
mod world;

use std::env;
use std::process::{Command, ExitCode};

use gridlb_guest_network::NetworkPolicy;
use libtest_mimic::{Arguments, Trial};

use crate::guest::Guest;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Route {
    Tun,
    Proxy,
}

/// Root can always make a tun device, so it has no proxy.
const SETUPS: [(&str, bool, Route); 3] =
    [("root_tun", true, Route::Tun), ("user_tun", false, Route::Tun), ("user_proxy", false, Route::Proxy)];

#[derive(Clone)]
struct Case {
    name: String,
    body: fn(&Guest),
    is_root: bool,
    route: Route,
    only: Option<Route>,
    policy: NetworkPolicy,
    host_has_ipv6: bool,
    resolv_conf: &'static str,
    /// What the server must say of an upload once the guest's process has ended.
    last_upload: Option<&'static str>,
}

impl Case {
    fn new(name: &str, body: fn(&Guest)) -> Self {
        Self {
            name: name.to_owned(),
            body,
            is_root: false,
            route: Route::Tun,
            only: None,
            policy: NetworkPolicy { outbound: true, host_ports: vec![servers::OPENED_PORT] },
            host_has_ipv6: true,
            resolv_conf: "nameserver 127.0.0.53\nsearch lab.test\noptions timeout:1\n",
            last_upload: None,
        }
    }
}

/// Names a test after its function, and sets any fields of its `Case`.
#[macro_export]
macro_rules! case {
    ($body:ident $(, $field:ident: $value:expr)*) => {
        $crate::Case { $($field: $value,)* ..$crate::Case::new(stringify!($body), $body) }
    };
}

fn cases() -> Vec<Case> {
    let mut all = Vec::new();
    for case in [connections::cases(), names::cases(), proxy::cases(), walls::cases()].concat() {
        for (setup, is_root, route) in SETUPS {
            if case.only.is_none_or(|only| only == route) {
                all.push(Case { name: format!("{setup}::{}", case.name), is_root, route, ..case.clone() });
            }
        }
    }
    all
}

/// Runs this program again, to play `role` in a test.
fn play(role: &str, case: &Case) -> Result<(), String> {
    let mut command = Command::new(env::current_exe().unwrap());
    let output = command.args([role, &case.name]).output().unwrap();
    if output.status.success() {
        return Ok(());
    }
    Err(format!("{role}: {}\n{}", output.status, String::from_utf8_lossy(&output.stderr)))
}

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().collect();
    if let [_, role, name] = &arguments[..]
        && let Some(case) = cases().iter().find(|case| case.name == *name)
        && let Some((_, act)) = [("--world", world::run as fn(&Case)), ("--guest", guest::run)]
            .iter()
            .find(|(flag, _)| flag == role)
    {
        act(case);
        return ExitCode::SUCCESS;
    }
    let is_ignored = !world::can_be_built();
    let trial = |case: Case| {
        Trial::test(case.name.clone(), move || Ok(play("--world", &case)?)).with_ignored_flag(is_ignored)
    };
    libtest_mimic::run(&Arguments::from_args(), cases().into_iter().map(trial).collect()).exit_code()
}
