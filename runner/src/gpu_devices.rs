//! Finds the device files through which a program uses this machine's GPUs, and checks that a guest could open them.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use common::cause::{CauseText, UnfitCause};
use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::io::Errno;

use crate::Account;

const NVIDIA_CONTROL: &str = "dev/nvidiactl";
const NVIDIA_UVM: &str = "dev/nvidia-uvm";
/// Only profilers and debuggers need this one.
const NVIDIA_UVM_TOOLS: &str = "dev/nvidia-uvm-tools";
const AMD_CONTROL: &str = "dev/kfd";
const WSL_DEVICE: &str = "dev/dxg";
/// The minor number of `/dev/nvidiactl`.
const NVIDIA_CONTROL_MINOR: u32 = 255;
/// Loading a kernel module takes about a second.
const MODPROBE_TIMEOUT: Duration = Duration::from_secs(4);

/// One NVIDIA GPU, as its driver lists it.
pub struct GpuDevice {
    pub uuid: String,
    /// The N of its `/dev/nvidiaN`. The driver numbers GPUs in another order than CUDA, `nvidia-smi` and Slurm do.
    pub number: u32,
}

/// The kernel driver through which programs reach the machine's GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuDriver {
    Nvidia,
    Amd,
    /// The Windows Subsystem for Linux has one device for all GPUs, whoever made them.
    Wsl,
}

/// Lists the machine's NVIDIA GPUs in the order of their PCI addresses.
pub fn gpu_devices() -> Vec<GpuDevice> {
    Machine::this().nvidia_gpus()
}

/// Returns the driver of the machine's GPUs, if it is one that gridlb knows.
pub fn gpu_driver() -> Option<GpuDriver> {
    Machine::this().driver()
}

/// Returns the device files of a guest that was given these GPUs. All of them exist.
///
/// A number is the N of `/dev/nvidiaN`, or for AMD the GPU's position in ROCm's order.
pub(crate) fn guest_device_files(gpus: &[u32]) -> Vec<PathBuf> {
    Machine::this().guest_files(gpus)
}

/// Checks that a guest under this account could use so many GPUs, and first has missing device files made.
///
/// Call it outside any sandbox, and not as that account. It may block for a few seconds.
pub(crate) fn check_for_guests(gpus_wanted: u32, account: Option<&Account>) -> Result<(), UnfitCause> {
    if gpus_wanted == 0 {
        return Ok(());
    }
    // A MIG instance is opened through files in /dev/nvidia-caps, which a guest is not given.
    if env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|list| list.contains("MIG-")) {
        return Err(UnfitCause::GpuIsMigInstance);
    }
    let machine = Machine::this();
    for arguments in machine.modprobe_calls() {
        run_nvidia_modprobe(&arguments);
    }
    Account::act(account, || machine.check_access(gpus_wanted))
        .map_err(|error| UnfitCause::AccountUnusable { error: CauseText::of(error) })?
}

/// A machine's `/dev`, `/proc` and `/sys`, which tests replace with a directory.
struct Machine<'a> {
    root: &'a Path,
}

impl Machine<'_> {
    fn this() -> Self {
        Self { root: Path::new("/") }
    }

    fn has(&self, path: &str) -> bool {
        self.root.join(path).exists()
    }

    /// NVIDIA comes before AMD, because many processors have a small AMD GPU built in.
    fn driver(&self) -> Option<GpuDriver> {
        if self.has(NVIDIA_CONTROL) || !self.nvidia_gpus().is_empty() {
            Some(GpuDriver::Nvidia)
        } else if self.has(WSL_DEVICE) {
            Some(GpuDriver::Wsl)
        } else if self.has(AMD_CONTROL) {
            Some(GpuDriver::Amd)
        } else {
            None
        }
    }

    fn entries(&self, dir: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.root.join(dir)).into_iter().flatten().flatten();
        let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
        paths.sort();
        paths
    }

    /// Returns the entries of a directory whose names are this prefix and a number, in the order of the numbers.
    fn numbered_entries(&self, dir: &str, prefix: &str) -> Vec<PathBuf> {
        let number = |path: &PathBuf| path.file_name()?.to_str()?.strip_prefix(prefix)?.parse::<u32>().ok();
        let mut paths = self.entries(dir);
        paths.retain(|path| number(path).is_some());
        paths.sort_by_key(number);
        paths
    }

    fn nvidia_gpus(&self) -> Vec<GpuDevice> {
        let read = |address: PathBuf| {
            let report = fs::read_to_string(address.join("information")).ok()?;
            let (uuid, minor) = (field(&report, "GPU UUID:")?, field(&report, "Device Minor:")?);
            Some(GpuDevice { uuid: uuid.into(), number: minor.parse().ok()? })
        };
        self.entries("proc/driver/nvidia/gpus").into_iter().filter_map(read).collect()
    }

    fn nvidia_file(&self, number: u32) -> PathBuf {
        self.root.join(format!("dev/nvidia{number}"))
    }

    /// Returns the render node of each AMD GPU, in ROCm's order. The topology lists processors too, which have none.
    fn amd_render_nodes(&self) -> Vec<PathBuf> {
        let read = |node: PathBuf| {
            let properties = fs::read_to_string(node.join("properties")).ok()?;
            let minor: u32 = field(&properties, "drm_render_minor ")?.parse().ok()?;
            (minor > 0).then(|| self.root.join(format!("dev/dri/renderD{minor}")))
        };
        self.numbered_entries("sys/class/kfd/kfd/topology/nodes", "").into_iter().filter_map(read).collect()
    }

    fn guest_files(&self, gpus: &[u32]) -> Vec<PathBuf> {
        if gpus.is_empty() {
            return Vec::new();
        }
        let mut files = Vec::new();
        match self.driver() {
            Some(GpuDriver::Nvidia) => {
                files.extend(gpus.iter().map(|&number| self.nvidia_file(number)));
                files.extend([NVIDIA_CONTROL, NVIDIA_UVM, NVIDIA_UVM_TOOLS].map(|path| self.root.join(path)));
            }
            Some(GpuDriver::Amd) => {
                let nodes = self.amd_render_nodes();
                files.extend(gpus.iter().filter_map(|&number| nodes.get(number as usize).cloned()));
                files.push(self.root.join(AMD_CONTROL));
            }
            Some(GpuDriver::Wsl) => files.push(self.root.join(WSL_DEVICE)),
            None => {}
        }
        files.retain(|file| file.exists());
        files
    }

    /// Returns the arguments with which `nvidia-modprobe` makes the missing device files. CUDA runs that setuid
    /// program by itself, but in a sandbox it has no privileges.
    fn modprobe_calls(&self) -> Vec<Vec<String>> {
        let mut calls = Vec::new();
        if self.driver() != Some(GpuDriver::Nvidia) {
            return calls;
        }
        let mut minors: Vec<_> = self.nvidia_gpus().iter().map(|gpu| gpu.number).collect();
        minors.retain(|&number| !self.nvidia_file(number).exists());
        if !self.has(NVIDIA_CONTROL) {
            minors.push(NVIDIA_CONTROL_MINOR);
        }
        if !minors.is_empty() {
            calls.push(minors.iter().flat_map(|minor| ["-c".into(), minor.to_string()]).collect());
        }
        if !self.has(NVIDIA_UVM) {
            calls.push(["-u", "-c", "0"].map(String::from).into());
        }
        calls
    }

    /// The calling thread must be acting as the guest's account.
    fn check_access(&self, gpus_wanted: u32) -> Result<(), UnfitCause> {
        let (controls, gpus, any_gpu): (&[&str], _, _) = match self.driver() {
            Some(GpuDriver::Nvidia) => {
                (&[NVIDIA_CONTROL, NVIDIA_UVM], self.numbered_entries("dev", "nvidia"), "dev/nvidiaN")
            }
            Some(GpuDriver::Amd) => (&[AMD_CONTROL], self.amd_render_nodes(), "dev/dri/renderDN"),
            Some(GpuDriver::Wsl) => return check_device(&self.root.join(WSL_DEVICE)),
            // A cluster's login node has no GPUs, and the compute node makes this check again.
            None => return Ok(()),
        };
        for control in controls {
            check_device(&self.root.join(control))?;
        }
        // Slurm and containers close the GPUs that they have not granted, so some may be out of reach.
        let mut faults: Vec<_> = gpus.iter().filter_map(|gpu| check_device(gpu).err()).collect();
        if gpus.len() - faults.len() >= gpus_wanted as usize {
            return Ok(());
        }
        let too_few = || UnfitCause::GpuDeviceMissing { path: self.root.join(any_gpu).as_path().into() };
        Err(faults.pop().unwrap_or_else(too_few))
    }
}

fn field<'a>(report: &'a str, name: &str) -> Option<&'a str> {
    report.lines().find_map(|line| line.strip_prefix(name)).map(str::trim)
}

/// Checks a device without opening it, since waking an idle GPU takes seconds.
fn check_device(path: &Path) -> Result<(), UnfitCause> {
    let Ok(metadata) = path.metadata() else {
        return Err(UnfitCause::GpuDeviceMissing { path: path.into() });
    };
    match accessat(CWD, path, Access::READ_OK | Access::WRITE_OK, AtFlags::EACCESS) {
        Ok(()) => Ok(()),
        // Before Linux 5.8 only the real user's rights can be asked about. A guest's own account is in no group.
        Err(Errno::NOSYS) if metadata.mode() & 0o006 == 0o006 => Ok(()),
        Err(_) => Err(UnfitCause::GpuDeviceDenied { path: path.into() }),
    }
}

/// A failure needs no report here, because the caller then finds the device file missing.
fn run_nvidia_modprobe(arguments: &[String]) {
    let mut command = Command::new("nvidia-modprobe");
    command.args(arguments).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    let Ok(mut child) = command.spawn() else { return };
    let began = Instant::now();
    while let Ok(None) = child.try_wait() {
        if began.elapsed() > MODPROBE_TIMEOUT {
            let _ = child.kill();
            // A process that is stuck in the driver does not die at once.
            let _ = thread::Builder::new().spawn(move || child.wait());
            return;
        }
        thread::sleep(Duration::from_millis(10));
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use tempfile::TempDir;

    use super::*;

    const NVIDIA_REPORT: (&str, &str) =
        ("proc/driver/nvidia/gpus/0000:01:00.0/information", "GPU UUID: \t GPU-a\nDevice Minor: \t 1\n");

    fn root_with(devices: &[&str], reports: &[(&str, &str)]) -> TempDir {
        let root = tempfile::tempdir().unwrap();
        let devices = devices.iter().map(|name| (format!("dev/{name}"), ""));
        for (path, text) in devices.chain(reports.iter().map(|&(path, text)| (path.into(), text))) {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    fn files_of(root: &TempDir, gpus: &[u32]) -> String {
        let (files, dev) = (Machine { root: root.path() }.guest_files(gpus), root.path().join("dev"));
        let names = files.iter().map(|file| file.strip_prefix(&dev).unwrap().to_str().unwrap());
        names.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_guest_gets_its_own_nvidia_gpu_and_the_control_files_even_beside_a_built_in_amd_gpu() {
        let root =
            root_with(&["nvidia0", "nvidia1", "nvidiactl", "nvidia-uvm", "nvidia-modeset", "kfd"], &[]);
        assert_eq!(files_of(&root, &[1]), "nvidia1 nvidiactl nvidia-uvm");
        assert_eq!(files_of(&root, &[]), "");
        let machine = Machine { root: root.path() };
        assert!(machine.modprobe_calls().is_empty());
        assert_eq!(machine.check_access(2), Ok(()));
        assert!(matches!(machine.check_access(3), Err(UnfitCause::GpuDeviceMissing { .. })));
    }

    #[test]
    fn amd_gpus_are_numbered_in_the_order_of_the_topology_without_its_processors() {
        let root = root_with(
            &["kfd", "dri/renderD128", "dri/renderD129", "dri/renderD130", "dri/card0"],
            &[
                ("sys/class/kfd/kfd/topology/nodes/0/properties", "simd_count 0\ndrm_render_minor 0\n"),
                ("sys/class/kfd/kfd/topology/nodes/2/properties", "simd_count 8\ndrm_render_minor 130\n"),
                ("sys/class/kfd/kfd/topology/nodes/10/properties", "simd_count 8\ndrm_render_minor 129\n"),
            ],
        );
        assert_eq!(files_of(&root, &[0]), "dri/renderD130 kfd");
        assert_eq!(files_of(&root, &[1]), "dri/renderD129 kfd");
        assert_eq!(Machine { root: root.path() }.check_access(2), Ok(()));
    }

    #[test]
    fn wsl_has_one_device_for_every_gpu() {
        assert_eq!(files_of(&root_with(&["dxg"], &[]), &[0, 1]), "dxg");
    }

    #[test]
    fn missing_nvidia_files_are_asked_for_and_refuse_the_job_while_they_stay_missing() {
        let fresh = root_with(&[], &[NVIDIA_REPORT]);
        let calls = Machine { root: fresh.path() }.modprobe_calls();
        assert_eq!(calls.iter().map(|call| call.join(" ")).collect::<Vec<_>>(), ["-c 1 -c 255", "-u -c 0"]);

        let root = root_with(&["nvidia1", "nvidiactl"], &[NVIDIA_REPORT]);
        let path = root.path().join(NVIDIA_UVM).as_path().into();
        assert_eq!(Machine { root: root.path() }.check_access(1), Err(UnfitCause::GpuDeviceMissing { path }));
    }

    #[test]
    fn a_device_that_the_guests_account_cannot_open_refuses_the_job() {
        let root = root_with(&["dxg"], &[]);
        let device = root.path().join(WSL_DEVICE);
        for (path, mode) in [(root.path(), 0o755), (&root.path().join("dev"), 0o755), (&device, 0o060)] {
            fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
        }
        let account = rustix::process::geteuid().is_root().then(Account::guest);
        let verdict = Account::act(account.as_ref(), || Machine { root: root.path() }.check_access(1));
        assert_eq!(verdict.unwrap(), Err(UnfitCause::GpuDeviceDenied { path: device.as_path().into() }));
    }
}
