//! A Slurm site against real Slurm. Needs root, for namespaces, and Debian's slurm-wlm and munge.

mod cluster;
mod faults;
#[path = "../harness/mod.rs"]
mod harness;
mod pipeline;
mod releases;
mod running;
mod spillover;

use cluster::TestCluster;
use harness::Grid;

/// A grid whose first site submits to a Slurm cluster.
///
/// The cluster is dropped first, so that its jobs are gone before the grid's directory is.
struct ClusterGrid {
    cluster: TestCluster,
    grid: Grid,
}

impl ClusterGrid {
    /// Site `a` is the cluster, and the others are workstations with these many cores.
    fn new(options: &[&str], workstations: &[u32]) -> Self {
        Self::with(&[], options, workstations)
    }

    fn with(settings: &[&str], options: &[&str], workstations: &[u32]) -> Self {
        let mut grid = Grid::empty();
        let cluster = TestCluster::start(&grid, settings);
        grid.enter(cluster.prepare(&grid, options));
        let shared = grid.shared();
        for cores in workstations {
            grid.add(&["--cores", &cores.to_string(), "--share", shared.to_str().unwrap()]);
        }
        grid.settle();
        Self { cluster, grid }
    }
}
