//! Turns a grid's file into a [`ReplayInput`]: names become numbers, and traces and workloads become jobs.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use common::SiteName;
use common::limits::SITES;
use policy::sharing::{BadRules, QueueRules, SharingRules};
use toml::Spanned;

use super::grid_file::{FailureTable, GridFile, GridFileText, LinkTable, QueueTable, SiteTable};
use super::limits::InputTotals;
use super::synthetic_workload::{SyntheticWorkload, WorkloadError};
use super::{MissingTraceFields, ReplayInput, ReplayInputError, swf};
use crate::replay::{GridModel, LinkModel, SiteModel, SiteOutage};

impl ReplayInput {
    pub fn read(path: &Path) -> Result<Self, ReplayInputError> {
        Self::from_source(&GridFileText::read(path)?)
    }

    fn from_source(source: &GridFileText) -> Result<Self, ReplayInputError> {
        let file = source.parse()?;
        let names = SiteNames::new(source, &file.site)?;
        let sites = file.site.iter().map(|site| names.site(site)).collect::<Result<_, _>>()?;
        let mut grid = GridModel { sites, links: BTreeMap::new(), failures: names.failures(&file.failure)? };
        for link in &file.link {
            names.add_link(&mut grid, link)?;
        }
        let missing = vec![MissingTraceFields::default(); grid.sites.len()];
        let mut input = Self { grid, missing, files: vec![source.path.into()] };
        input.add_jobs(source, &file)?;
        Ok(input)
    }

    pub fn jobs(&self) -> u64 {
        self.grid.sites.iter().map(|site| site.jobs.len() as u64).sum()
    }

    fn add_jobs(&mut self, source: &GridFileText, file: &GridFile) -> Result<(), ReplayInputError> {
        let mut totals = InputTotals::default();
        // Every workload is sized before any is made, so that too many jobs are refused at once.
        let mut workloads = Vec::new();
        for (table, site) in file.site.iter().zip(&self.grid.sites) {
            let size = |workload| {
                if table.trace.is_some() {
                    return Err(WorkloadError::AlsoHasTrace);
                }
                let workload = SyntheticWorkload::new(workload, site, file.seed)?;
                totals.add_jobs(workload.jobs)?;
                Ok(workload)
            };
            let error_at = |problem: WorkloadError| {
                source.error_at(&table.name, format!("the workload of {}: {problem}", site.name))
            };
            workloads.push(table.workload.as_ref().map(size).transpose().map_err(error_at)?);
        }
        for (index, (table, workload)) in file.site.iter().zip(workloads).enumerate() {
            let jobs = &mut self.grid.sites[index].jobs;
            if let Some(workload) = workload {
                *jobs = workload.generate();
            } else if let Some(trace) = &table.trace {
                let path = source.path.parent().unwrap_or(source.path).join(trace.get_ref());
                let opened = open(&path).map_err(|error| {
                    let advice = "give an SWF file's path, from the folder of this file";
                    source.error_at(trace, format!("cannot read {}: {error}: {advice}", path.display()))
                })?;
                (*jobs, self.missing[index]) = swf::read(&path, opened, &mut totals)?;
                self.files.push(path);
            }
            for job in jobs {
                job.input = table.input.map_or(0, |input| input.0);
            }
        }
        match (self.jobs(), self.missing.iter().sum::<MissingTraceFields>().skipped()) {
            (0, 0) => Err(source.file_error("there are no jobs: give a site a trace with records, or a workload")),
            (0, skipped) => Err(source.file_error(format!(
                "there are no jobs, and {skipped} skipped: a record needs a submit time, a run time and a width, \
                 in fields 2, 4 and 5 or 8"
            ))),
            _ => Ok(()),
        }
    }
}

fn open(path: &Path) -> std::io::Result<File> {
    if path.is_dir() { Err(std::io::ErrorKind::IsADirectory.into()) } else { File::open(path) }
}

fn queues(site: &SiteTable) -> Result<SharingRules, BadRules> {
    let usual = QueueRules::default();
    let rules = |table: &QueueTable| QueueRules {
        members: table.members.iter().map(|member| member.0.to_string()).collect(),
        quota: table.quota.map_or(usual.quota, |quota| quota.0),
        limit: table.limit.map_or(usual.limit, |limit| limit.0),
        shareable: table.shareable.unwrap_or(usual.shareable),
        policy: table.policy.map_or(usual.policy, |policy| policy.0),
    };
    let queues = site.queues.iter().map(|(name, table)| (name.clone(), rules(table))).collect();
    SharingRules::new(queues, site.grace.map_or(SharingRules::default().grace, |grace| grace.0))
}

/// Looks up the number of each site that the file names.
struct SiteNames<'a> {
    source: &'a GridFileText<'a>,
    numbers: BTreeMap<&'a SiteName, usize>,
}

impl<'a> SiteNames<'a> {
    fn new(source: &'a GridFileText, sites: &'a [SiteTable]) -> Result<Self, ReplayInputError> {
        if sites.is_empty() {
            return Err(
                source.file_error("there are no sites: add a [[site]] with a name, cores and a trace")
            );
        }
        if let Some(extra) = sites.get(SITES) {
            return Err(source.error_at(&extra.name, format!("a grid has at most {SITES} sites: give fewer")));
        }
        let mut numbers = BTreeMap::new();
        for (number, SiteTable { name, .. }) in sites.iter().enumerate() {
            if numbers.insert(name.get_ref(), number).is_some() {
                return Err(source.error_at(name, format!("two sites are named {name}: rename one")));
            }
        }
        Ok(Self { source, numbers })
    }

    fn number(&self, name: &Spanned<SiteName>) -> Result<usize, ReplayInputError> {
        let unknown = || {
            self.source.error_at(name, format!("no site is named {name}: correct it, or add its [[site]]"))
        };
        self.numbers.get(name.get_ref()).copied().ok_or_else(unknown)
    }

    fn site(&self, table: &SiteTable) -> Result<SiteModel, ReplayInputError> {
        let mut neighbours = Vec::new();
        for name in &table.neighbours {
            if *name == table.name {
                return Err(self
                    .source
                    .error_at(name, format!("{name} is its own neighbour: list only other sites")));
            }
            // In a ring of two, the other site is on both sides.
            let number = self.number(name)?;
            if !neighbours.contains(&number) {
                neighbours.push(number);
            }
        }
        Ok(SiteModel {
            name: table.name.get_ref().clone(),
            cores: table.cores.0,
            speed: table.speed.map_or(1.0, |speed| speed.0),
            neighbours,
            link: LinkModel {
                delay: table.delay.map(|delay| delay.0).unwrap_or_default(),
                bandwidth: table.bandwidth.map(|bandwidth| bandwidth.0),
            },
            queues: queues(table).map_err(|problem| self.source.error_at(&table.name, problem))?.into(),
            suspends_guests: table.suspend_guests,
            jobs: Vec::new(),
        })
    }

    fn add_link(&self, grid: &mut GridModel, table: &LinkTable) -> Result<(), ReplayInputError> {
        let error_at = |problem| self.source.error_at(&table.between, problem);
        let (a, b) = match table.between.get_ref().as_slice() {
            [a, b] if a != b => (self.number(a)?, self.number(b)?),
            _ => return Err(error_at("a link joins two different sites: write between = [\"a\", \"b\"]")),
        };
        let usual = grid.link(a, b);
        let link = LinkModel {
            delay: table.delay.map_or(usual.delay, |delay| delay.0),
            bandwidth: table.bandwidth.map(|bandwidth| bandwidth.0).or(usual.bandwidth),
        };
        match grid.links.insert((a.min(b), a.max(b)), link) {
            Some(_) => Err(error_at("these sites already have a link, which holds both ways: keep one")),
            None => Ok(()),
        }
    }

    fn failures(&self, tables: &[FailureTable]) -> Result<Vec<SiteOutage>, ReplayInputError> {
        let mut failures = Vec::new();
        for table in tables {
            let site = self.number(&table.site)?;
            failures.push((SiteOutage { site, at: table.at.get_ref().0, lasts: table.lasts.0 }, table));
        }
        failures.sort_by_key(|(failure, _)| (failure.site, failure.at));
        for ((earlier, _), (later, table)) in failures.iter().zip(failures.iter().skip(1)) {
            if earlier.site == later.site && later.at <= earlier.at + earlier.lasts {
                let problem = format!("{} is still down from another failure: merge the two", table.site);
                return Err(self.source.error_at(&table.at, problem));
            }
        }
        Ok(failures.into_iter().map(|(failure, _)| failure).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ms, secs};

    /// Six lines, which end within the table of `b`.
    const TWO: &str = "[[site]]\nname = 'a'\ncores = 2\n[[site]]\nname = 'b'\ncores = 4\n";

    fn read(rest: &str) -> Result<ReplayInput, String> {
        let source = GridFileText { path: "g.toml".as_ref(), text: format!("{TWO}{rest}") };
        ReplayInput::from_source(&source).map_err(|error| error.to_string())
    }

    #[test]
    fn every_key_reaches_the_model() {
        let ReplayInput { grid, .. } = read(
            "speed = 2\nneighbors = ['A', 'a']\ndelay = '20ms'\nbandwidth = '8Mbit/s'\ninput = '1K'
            workload.jobs = 3\nworkload.load = '80%'
            [[link]]\nbetween = ['b', 'a']\ndelay = '0.4s'
            [[failure]]\nsite = 'b'\nat = 0\nlasts = '1m'",
        )
        .unwrap();
        let b = &grid.sites[1];
        assert_eq!((b.cores, b.speed, &b.neighbours[..], b.link.delay), (4, 2.0, &[0][..], ms(20)));
        assert_eq!(b.jobs.iter().map(|job| job.input).collect::<Vec<_>>(), [1024; 3]);
        assert_eq!(grid.link(0, 1), LinkModel { delay: ms(400), bandwidth: Some(1_000_000) });
        assert_eq!(grid.failures, [SiteOutage { site: 1, at: secs(0), lasts: secs(60) }]);
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        let down = |at| format!("[[failure]]\nsite = 'a'\nat = '{at}'\nlasts = '2h'\n");
        let cases = [
            ("sped = 2", "line 7: unknown key `sped`, expected one of"),
            ("speed = 0", "line 7: cannot use \"0\": write a number from 0.01 to 100"),
            ("speed = nan", "line 7: cannot use"),
            ("delay = 20", "line 7: cannot use \"20\": a bare number"),
            ("neighbours = [\n'a',\n'c']", "line 9: no site is named c"),
            ("neighbours = ['b']", "line 7: b is its own neighbour"),
            ("neighbours = 'a'", "write a list as"),
            ("trace = 'absent.swf'", "line 7: cannot read absent.swf"),
            ("trace = 'x'\nworkload = {}", "line 5: the workload of b: the site also has a trace"),
            ("workload = { jobs = 5 }", "line 5: the workload of b: give two of"),
            ("workload = { duration = '9d', rate = '1000/s' }", "at most 10000000 jobs"),
            ("[[site]]\nname = 'A'\ncores = 1", "line 8: two sites are named a"),
            ("[[site]]\nname = 'c'", "line 7: missing key `cores`: add it"),
            ("[[link]]\nbetween = ['a', 'a']", "line 8: a link joins two different sites"),
            (
                "[[link]]\nbetween = ['a', 'b']\n[[link]]\nbetween = ['b', 'a']",
                "line 10: these sites already",
            ),
            (&(down("2h") + &down("1h")), "line 9: a is still down"),
            ("queues.x.quota = 70\nqueues.y.quota = '40%'", "line 5: the queues' quotas add up to 110%"),
            ("queues.x.quota = -1", "line 7: cannot use \"-1\": write a whole number from 0 to 100"),
            ("queues.x.members = ['ada']", "line 7: cannot use \"ada\": a member is a user's number"),
            ("queues.x.policy = 'lifo'", "line 7: cannot use \"lifo\": write fifo"),
            ("", "g.toml: there are no jobs"),
        ];
        for (rest, words) in cases {
            let error = read(rest).unwrap_err();
            assert!(error.starts_with("g.toml") && error.contains(words), "{error}");
        }
    }

    #[test]
    fn too_many_sites_are_refused() {
        let rest: String = (2..=SITES).map(|n| format!("[[site]]\nname = 's{n}'\ncores = 1\n")).collect();
        assert!(read(&rest).unwrap_err().contains("at most 4096 sites"));
    }
}
