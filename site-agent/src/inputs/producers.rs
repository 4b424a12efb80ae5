//! Finds the unfinished jobs, among those that a new one follows, which may write to its inputs.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use common::{JobNo, WorkingDirectory};
use scheduler::{InputPath, Job, Site};

use super::resolve_path;
use crate::core::AgentCore;
use crate::{blocking, lock};

/// Finds the jobs that may produce a new job's inputs.
pub struct ProducerFinder {
    core: Arc<AgentCore>,
    ancestors: Mutex<AncestorCache>,
}

/// An input of a new job, with the unfinished jobs that may write to it.
pub struct ProducedInput {
    pub input: InputPath,
    /// The jobs that write to a directory which holds the input, or lies within it.
    pub producers: Vec<Arc<Job>>,
}

/// The ancestors that submits have met, so that each link of a long chain need not look at all before it.
#[derive(Default)]
struct AncestorCache {
    /// The jobs that have been met. All the unfinished jobs that one of them follows are here too.
    known: HashSet<JobNo>,
    dirs: JobsByDir<JobNo>,
    /// How many jobs were left when those that had ended were last dropped.
    kept: usize,
}

/// Jobs by the directory that each writes to, as [`resolve_path`] spells it.
struct JobsByDir<T>(BTreeMap<PathBuf, Vec<T>>);

impl ProducerFinder {
    pub fn new(core: &Arc<AgentCore>) -> Self {
        Self { core: core.clone(), ancestors: Mutex::default() }
    }

    /// Pairs each input with its producers among `parents` and the unfinished jobs that those follow.
    pub async fn find(&self, inputs: Vec<InputPath>, parents: Vec<Arc<Job>>) -> Vec<ProducedInput> {
        let jobs = parents.clone();
        let (inputs, sources, mut producers) = blocking(move || {
            let sources: Vec<_> = inputs.iter().map(|input| resolve_path(&input.source)).collect();
            (inputs, sources, JobsByDir::of(jobs))
        })
        .await;
        // A parent's results hold nothing else, so no earlier job can matter to an input among them.
        if !sources.iter().all(|source| producers.holding(source).any(|producer| producer.results.is_some()))
        {
            let earlier = self.earlier_producers(&parents, &sources).await;
            producers = blocking(move || JobsByDir::of(parents.into_iter().chain(earlier))).await;
        }
        let made = |(input, source): (InputPath, PathBuf)| ProducedInput {
            input,
            producers: producers.overlapping(&source).cloned().collect(),
        };
        inputs.into_iter().zip(sources).map(made).collect()
    }

    async fn earlier_producers(&self, parents: &[Arc<Job>], sources: &[PathBuf]) -> Vec<Arc<Job>> {
        let new = self.core.view(|site| lock(&self.ancestors).unknown_ancestors(site, parents));
        let numbers: Vec<_> = new.iter().map(|job| job.spec.number).collect();
        let dirs = blocking(move || JobsByDir::of(new)).await;
        self.core.view(|site| {
            let mut ancestors = lock(&self.ancestors);
            ancestors.learn(site, numbers, dirs);
            ancestors.producers(site, parents, sources)
        })
    }
}

impl AncestorCache {
    /// The unfinished jobs that `parents` follow, and that are not known yet.
    fn unknown_ancestors(&self, site: &Site, parents: &[Arc<Job>]) -> Vec<Arc<Job>> {
        site.unfinished_ancestors(parents, |job| !self.known.contains(&job)).cloned().collect()
    }

    fn learn(&mut self, site: &Site, jobs: Vec<JobNo>, dirs: JobsByDir<Arc<Job>>) {
        let is_live = |job: &JobNo| site.is_unfinished(*job);
        for (dir, jobs) in dirs.0 {
            // Another submit may have met it meanwhile.
            let new = jobs.iter().map(|job| job.spec.number).filter(|job| !self.known.contains(job));
            self.dirs.0.entry(dir).or_default().extend(new);
        }
        self.known.extend(jobs.into_iter().filter(is_live));
        // Sweeping only once their number has doubled keeps the cost constant for each job.
        if self.known.len() > 2 * self.kept {
            self.known.retain(is_live);
            for jobs in self.dirs.0.values_mut() {
                jobs.retain(is_live);
            }
            self.dirs.0.retain(|_, jobs| !jobs.is_empty());
            self.kept = self.known.len();
        }
    }

    /// Returns the jobs that write to any of `sources` and that `parents` follow.
    fn producers(&self, site: &Site, parents: &[Arc<Job>], sources: &[PathBuf]) -> Vec<Arc<Job>> {
        let writers = sources.iter().flat_map(|source| self.dirs.overlapping(source)).copied();
        let mut wanted: BTreeSet<_> = writers.filter(|&job| site.is_unfinished(job)).collect();
        for parent in parents {
            wanted.remove(&parent.spec.number);
        }
        let Some(&oldest) = wanted.first() else { return Vec::new() };
        // A job follows only those with lower numbers.
        let ancestors = site.unfinished_ancestors(parents, |job| job >= oldest);
        ancestors.filter(|job| wanted.contains(&job.spec.number)).take(wanted.len()).cloned().collect()
    }
}

impl JobsByDir<Arc<Job>> {
    /// This blocks, to resolve links.
    fn of(jobs: impl IntoIterator<Item = Arc<Job>>) -> Self {
        let mut found = Self::default();
        // Many jobs' folders mostly lie side by side, so each parent directory is resolved once.
        let mut parent_dirs = BTreeMap::new();
        let mut resolve = |dir: &PathBuf| match dir.parent().zip(dir.file_name()) {
            Some((parent, name)) if !dir.is_symlink() => {
                parent_dirs.entry(parent.to_owned()).or_insert_with(|| resolve_path(parent)).join(name)
            }
            _ => resolve_path(dir),
        };
        for job in jobs {
            let dir = match &job.spec.place {
                WorkingDirectory::InPlace { dir, .. } => Some(dir),
                WorkingDirectory::Fresh => job.results.as_ref(),
            };
            if let Some(dir) = dir.map(&mut resolve) {
                found.0.entry(dir).or_default().push(job);
            }
        }
        found
    }
}

impl<T> JobsByDir<T> {
    /// Returns the jobs whose directory is `path`, or has it inside.
    fn holding(&self, path: &Path) -> impl Iterator<Item = &T> {
        path.ancestors().filter_map(|dir| self.0.get(dir)).flatten()
    }

    /// Returns the jobs whose directory holds `path`, or lies inside it.
    fn overlapping(&self, path: &Path) -> impl Iterator<Item = &T> {
        let within = self.0.range(path.to_owned()..).take_while(move |(dir, _)| dir.starts_with(path));
        within.flat_map(|(_, jobs)| jobs).chain(path.parent().into_iter().flat_map(|dir| self.holding(dir)))
    }
}

impl<T> Default for JobsByDir<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}
