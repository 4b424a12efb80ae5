//! A Slurm site against real Slurm. Needs root, for namespaces, and Debian's slurm-wlm and munge.

mod cluster;
mod faults;
#[path = "../harness/mod.rs"]
mod harness;
mod running;
mod spilling;
mod together;

use cluster::Cluster;
use harness::Grid;

/// The cluster comes first, so that its jobs are gone before the grid's directory is.
struct Lab {
    cluster: Cluster,
    grid: Grid,
}

impl Lab {
    /// Site `a` is the cluster, and the others are workstations with these many cores.
    fn new(options: &[&str], workstations: &[u32]) -> Self {
        Self::with(&[], options, workstations)
    }

    fn with(settings: &[&str], options: &[&str], workstations: &[u32]) -> Self {
        let mut grid = Grid::empty();
        let cluster = Cluster::start(&grid, settings);
        grid.enter(cluster.prepare(&grid, options));
        let shared = grid.shared();
        for cores in workstations {
            grid.add(&["--cores", &cores.to_string(), "--share", shared.to_str().unwrap()]);
        }
        grid.settle();
        Self { cluster, grid }
    }
}
