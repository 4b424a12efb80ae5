//! Finds each GPU's device file. The driver numbers them in another order than CUDA, `nvidia-smi` and Slurm do.

use std::fs;

/// One NVIDIA GPU, as its driver lists it.
pub struct GpuDevice {
    pub uuid: String,
    /// The N of its `/dev/nvidiaN`.
    pub number: u32,
}

/// Lists the machine's GPUs in the order of their PCI addresses.
pub fn gpu_devices() -> Vec<GpuDevice> {
    let entries = fs::read_dir("/proc/driver/nvidia/gpus").into_iter().flatten().flatten();
    let mut addresses: Vec<_> = entries.map(|entry| entry.path()).collect();
    addresses.sort();
    let read = |address: std::path::PathBuf| {
        let report = fs::read_to_string(address.join("information")).ok()?;
        let field = |name| report.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        Some(GpuDevice { uuid: field("GPU UUID:")?.into(), number: field("Device Minor:")?.parse().ok()? })
    };
    addresses.into_iter().filter_map(read).collect()
}
