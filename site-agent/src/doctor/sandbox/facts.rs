//! Reads the settings of this machine that decide which sandbox it can give.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use crate::users::is_root;

const IMITATION_VARIABLES: [&str; 2] = ["GRIDLB_NO_NAMESPACES", "GRIDLB_LANDLOCK_ABI"];
/// The kinds of namespace, as the settings `user.max_KIND_namespaces` call them.
const NAMESPACE_KINDS: [&str; 6] = ["user", "mnt", "pid", "ipc", "net", "uts"];

/// What bears on a machine's sandbox. The default is a machine that refuses nothing.
#[derive(Clone, Debug, Default)]
pub struct MachineFacts {
    pub is_root: bool,
    /// The kernel's major and minor version.
    pub kernel: Option<(u32, u32)>,
    /// The variables that are set to imitate an older system.
    pub imitations: Vec<&'static str>,
    pub in_container: bool,
    /// Whether `kernel.apparmor_restrict_unprivileged_userns` is 1, and this process has no profile of its own.
    pub apparmor_restricts: bool,
    /// Whether `kernel.unprivileged_userns_clone` is 0.
    pub userns_clone_off: bool,
    /// The kinds of namespace whose limit is 0.
    pub zero_limits: Vec<&'static str>,
    /// The active security modules, if the kernel was built with Landlock and it is not among them.
    pub modules_without_landlock: Option<String>,
    pub boot_tool: Option<BootTool>,
    /// Why `/dev/net/tun` cannot be opened.
    pub tun_error: Option<io::ErrorKind>,
    /// The path of gridlb's own file, without links.
    pub program: PathBuf,
    /// Whether an account other than root could put another program at that path.
    pub program_is_replaceable: bool,
}

/// The program with which a distribution changes the kernel's command line.
#[derive(Clone, Copy, Debug)]
pub enum BootTool {
    Grubby,
    UpdateGrub,
}

impl MachineFacts {
    /// This blocks, since it looks at the directories above gridlb's own file.
    pub fn read() -> Self {
        let is = |setting: &str, value| read(format!("/proc/sys/{setting}")).as_deref() == Some(value);
        let release = read("/proc/sys/kernel/osrelease").unwrap_or_default();
        let mut numbers = release.split(['.', '-']).map(|number| number.parse().ok());
        let has_profile = read("/proc/self/attr/current").is_some_and(|label| label.starts_with("gridlb"));
        let boot_tools =
            [("/usr/sbin/grubby", BootTool::Grubby), ("/usr/sbin/update-grub", BootTool::UpdateGrub)];
        let program = own_program();
        Self {
            is_root: is_root(),
            kernel: numbers.next().flatten().zip(numbers.next().flatten()),
            imitations: IMITATION_VARIABLES.into_iter().filter(|name| env::var_os(name).is_some()).collect(),
            in_container: in_container(),
            apparmor_restricts: is("kernel/apparmor_restrict_unprivileged_userns", "1") && !has_profile,
            userns_clone_off: is("kernel/unprivileged_userns_clone", "0"),
            zero_limits: (NAMESPACE_KINDS.into_iter())
                .filter(|kind| is(&format!("user/max_{kind}_namespaces"), "0"))
                .collect(),
            modules_without_landlock: modules_without_landlock(&release),
            boot_tool: boot_tools
                .into_iter()
                .find(|(path, _)| Path::new(path).exists())
                .map(|(_, tool)| tool),
            tun_error: fs::File::options()
                .read(true)
                .write(true)
                .open("/dev/net/tun")
                .err()
                .map(|e| e.kind()),
            program_is_replaceable: program.ancestors().any(is_writable_without_root),
            program,
        }
    }
}

fn read(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().into())
}

/// After an upgrade, the next agent runs from the path at which this one's file used to be.
fn own_program() -> PathBuf {
    let link = fs::read_link("/proc/self/exe").unwrap_or_default();
    let bytes = link.as_os_str().as_bytes();
    OsStr::from_bytes(bytes.strip_suffix(b" (deleted)").unwrap_or(bytes)).into()
}

fn is_writable_without_root(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.uid() != 0 || file.mode() & 0o022 != 0)
}

fn in_container() -> bool {
    ["/.dockerenv", "/run/.containerenv", "/.singularity.d"].iter().any(|path| Path::new(path).exists())
        || env::var_os("KUBERNETES_SERVICE_HOST").is_some()
        // systemd counts WSL as a container, but it has a kernel of its own.
        || read("/run/systemd/container").is_some_and(|kind| kind != "wsl")
}

fn modules_without_landlock(release: &str) -> Option<String> {
    let modules = read("/sys/kernel/security/lsm")?;
    if modules.split(',').any(|module| module == "landlock") {
        return None;
    }
    let config = read(format!("/boot/config-{release}"))?;
    config.lines().any(|line| line == "CONFIG_SECURITY_LANDLOCK=y").then_some(modules)
}
