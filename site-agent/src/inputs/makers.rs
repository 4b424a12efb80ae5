//! Finds the unfinished jobs, among those that a new one follows, which may write to its inputs.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use common::{JobNo, Place};
use scheduler::{InputPath, Job, Site};

use super::parents::tidy;
use crate::agent::Agent;
use crate::{blocking, lock};

pub struct Made {
    pub input: InputPath,
    /// The jobs that write to a directory which it is in or holds.
    pub makers: Vec<Arc<Job>>,
}

/// The ancestors that submits have met, so that each link of a long chain need not look at all before it.
#[derive(Default)]
pub(super) struct Ancestors {
    /// With each, all the unfinished jobs that it follows.
    known: HashSet<JobNo>,
    dirs: ByDir<JobNo>,
    /// How many were left when those that had ended were last dropped.
    kept: usize,
}

/// Jobs by the directory that each writes to, as [`tidy`] spells it.
struct ByDir<T>(BTreeMap<PathBuf, Vec<T>>);

impl Agent {
    pub async fn find_makers(&self, inputs: Vec<InputPath>, parents: Vec<Arc<Job>>) -> Vec<Made> {
        let jobs = parents.clone();
        let (inputs, sources, mut makers) = blocking(move || {
            let sources: Vec<_> = inputs.iter().map(|input| tidy(&input.source)).collect();
            (inputs, sources, ByDir::of(jobs))
        })
        .await;
        // A parent's results hold nothing else, so no earlier job can matter to an input among them.
        if !sources.iter().all(|source| makers.holding(source).any(|maker| maker.results.is_some())) {
            let earlier = self.earlier_makers(&parents, &sources).await;
            makers = blocking(move || ByDir::of(parents.into_iter().chain(earlier))).await;
        }
        let made = |(input, source): (InputPath, PathBuf)| Made {
            input,
            makers: makers.touching(&source).cloned().collect(),
        };
        inputs.into_iter().zip(sources).map(made).collect()
    }

    async fn earlier_makers(&self, parents: &[Arc<Job>], sources: &[PathBuf]) -> Vec<Arc<Job>> {
        let new = self.view(|site| lock(&self.inputs.ancestors).strangers(site, parents));
        let numbers: Vec<_> = new.iter().map(|job| job.spec.number).collect();
        let dirs = blocking(move || ByDir::of(new)).await;
        self.view(|site| {
            let mut ancestors = lock(&self.inputs.ancestors);
            ancestors.learn(site, numbers, dirs);
            ancestors.makers(site, parents, sources)
        })
    }
}

impl Ancestors {
    /// The unfinished jobs that `parents` follow, and that are not known yet.
    fn strangers(&self, site: &Site, parents: &[Arc<Job>]) -> Vec<Arc<Job>> {
        site.unfinished_ancestors(parents, |job| !self.known.contains(&job)).cloned().collect()
    }

    fn learn(&mut self, site: &Site, jobs: Vec<JobNo>, dirs: ByDir<Arc<Job>>) {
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
            self.dirs.0.values_mut().for_each(|jobs| jobs.retain(is_live));
            self.dirs.0.retain(|_, jobs| !jobs.is_empty());
            self.kept = self.known.len();
        }
    }

    /// Of the jobs that write to any of `sources`, those that `parents` follow.
    fn makers(&self, site: &Site, parents: &[Arc<Job>], sources: &[PathBuf]) -> Vec<Arc<Job>> {
        let writers = sources.iter().flat_map(|source| self.dirs.touching(source)).copied();
        let mut wanted: BTreeSet<_> = writers.filter(|&job| site.is_unfinished(job)).collect();
        parents.iter().for_each(|parent| _ = wanted.remove(&parent.spec.number));
        let Some(&oldest) = wanted.first() else { return Vec::new() };
        // A job follows only those with lower numbers.
        let ancestors = site.unfinished_ancestors(parents, |job| job >= oldest);
        ancestors.filter(|job| wanted.contains(&job.spec.number)).take(wanted.len()).cloned().collect()
    }
}

impl ByDir<Arc<Job>> {
    /// Blocks, to resolve links.
    fn of(jobs: impl IntoIterator<Item = Arc<Job>>) -> Self {
        let mut found = Self::default();
        // Many jobs' folders mostly lie side by side, so the way to them is resolved once.
        let mut ways = BTreeMap::new();
        let mut resolve = |dir: &PathBuf| match dir.parent().zip(dir.file_name()) {
            Some((way, name)) if !dir.is_symlink() => {
                ways.entry(way.to_owned()).or_insert_with(|| tidy(way)).join(name)
            }
            _ => tidy(dir),
        };
        for job in jobs {
            let dir = match &job.spec.place {
                Place::InPlace { dir, .. } => Some(dir),
                Place::Fresh => job.results.as_ref(),
            };
            if let Some(dir) = dir.map(&mut resolve) {
                found.0.entry(dir).or_default().push(job);
            }
        }
        found
    }
}

impl<T> ByDir<T> {
    /// Those whose directory is `path`, or has it inside.
    fn holding(&self, path: &Path) -> impl Iterator<Item = &T> {
        path.ancestors().filter_map(|dir| self.0.get(dir)).flatten()
    }

    /// Those, and the ones whose directory is inside `path`.
    fn touching(&self, path: &Path) -> impl Iterator<Item = &T> {
        let within = self.0.range(path.to_owned()..).take_while(move |(dir, _)| dir.starts_with(path));
        within.flat_map(|(_, jobs)| jobs).chain(path.parent().into_iter().flat_map(|dir| self.holding(dir)))
    }
}

impl<T> Default for ByDir<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}
