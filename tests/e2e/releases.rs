//! State directories that other releases wrote. An earlier one's opens whole, and a newer one's is left untouched.
//!
//! `tests/fixtures/make.sh` writes the fixtures, and names the jobs in them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use api::{Explanation, Reservations, SiteState, State};
use common::WallTime;
use serde_json::Value;
use site_agent::net::InvitationToken;

use crate::harness::{Ran, Site, Web, install_binary, owners, until};
use crate::storage::pruning::files_holding;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures");
/// Where each was made. The jobs in it hold paths under this.
const MADE_IN: &str = "/tmp/gridlb-fixture.000000";
/// Where SQLite's header has the application's format number.
const FORMAT_AT: u64 = 60;

struct Fixture {
    site: Site,
    root: tempfile::TempDir,
}

#[test]
fn this_release_has_a_fixture_in_its_own_format() {
    let format = |site: &Site| {
        let read = |file| fs::read(site.dir.join(file)).unwrap();
        (read("store.db")[FORMAT_AT as usize..][..4].to_vec(), read("keeper/version"))
    };
    let root = tempfile::tempdir().unwrap();
    let mut fresh = Site::new(root.path(), "fresh", &["--cores", "0"]);
    fresh.start();
    fresh.stop();
    let archive = Path::new(FIXTURES).join(concat!(env!("CARGO_PKG_VERSION"), ".tar.gz"));
    let advice = "raise gridlb's version, and run tests/fixtures/make.sh";
    assert!(archive.exists(), "{advice}");
    assert_eq!(format(&Fixture::unpack(&archive, None).site), format(&fresh), "{advice}");
}

#[test]
fn every_releases_directory_opens_whole_and_its_waiting_jobs_run() {
    for archive in archives() {
        for owner in owners() {
            let mut fixture = Fixture::unpack(&archive, owner);
            fixture.pass_for_the_original();
            fixture.site.start();
            fixture.gives_the_same_answers(|_| ());
            fixture.knows_its_grid();
            fixture.honours_its_tokens();
            fixture.keeps_its_reservation();
            fixture.finishes_its_jobs();
            fixture.honours_its_invitation();
            assert!(!fixture.site.status().notices.concat().contains("went back in time"));
        }
    }
}

#[test]
fn an_older_store_gets_the_format_and_the_tables_of_a_new_one_before_its_agent_answers() {
    let layout = |site: &mut Site| {
        site.start();
        site.kill();
        let store = site.dir.join("store.db");
        let format = fs::read(&store).unwrap()[FORMAT_AT as usize..][..4].to_vec();
        let sql = rusqlite::Connection::open(&store).unwrap();
        let mut schema = sql.prepare("SELECT ifnull(sql, name) FROM sqlite_schema ORDER BY name").unwrap();
        let schema: Vec<String> =
            schema.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect();
        (format, schema, fs::read(site.dir.join("keeper/version")).unwrap())
    };
    let root = tempfile::tempdir().unwrap();
    let fresh = layout(&mut Site::new(root.path(), "fresh", &["--cores", "0"]));
    for archive in archives() {
        assert_eq!(layout(&mut Fixture::unpack(&archive, None).site), fresh);
    }
}

#[test]
fn an_older_store_with_a_row_that_cannot_be_read_stays_in_its_format() {
    let fixture = Fixture::unpack(&archives()[0], None);
    let open = || rusqlite::Connection::open(fixture.site.dir.join("store.db")).unwrap();
    open().execute_batch("INSERT INTO state VALUES ('damaged', 'damaged')").unwrap();
    fixture.site.start_in_vain().failed_with("a stored value is damaged");
    assert_eq!(open().pragma_query_value(None, "user_version", |row| row.get(0)), Ok(1));
}

#[test]
fn rows_that_the_first_release_deleted_are_erased_after_the_upgrade() {
    let mut fixture = Fixture::unpack(&archives()[0], None);
    let (site, marker) = (&mut fixture.site, "a deleted guest");
    let sql = rusqlite::Connection::open(site.dir.join("store.db")).unwrap();
    sql.execute("INSERT INTO state VALUES ('guest', ?)", [marker.repeat(50_000)]).unwrap();
    sql.execute("DELETE FROM state WHERE key = 'guest'", []).unwrap();
    drop(sql);
    assert!(!files_holding(&site.dir, marker).is_empty());
    site.start();
    until("they are erased", || files_holding(&site.dir, marker).is_empty());
}

#[test]
fn a_backup_from_any_release_opens_and_holds_its_waiting_jobs() {
    for archive in archives() {
        let mut fixture = Fixture::unpack(&archive, None);
        fixture.site.start();
        fixture.gives_the_same_answers(hold_after_rollback);
        let (site, waiting) = (&fixture.site, fixture.note("waiting"));
        assert!(site.show(&waiting).summary.reason.unwrap().contains("went back in time"));
        site.ok(&["retry", &waiting]);
        assert_eq!(fixture.output_of("waiting"), "script waiting blue\nsome input\n");
    }
}

#[test]
fn fields_that_a_later_release_adds_to_the_same_format_do_no_harm() {
    let mut fixture = Fixture::unpack(&archives()[0], None);
    fixture.pass_for_the_original();
    let add = |value: &mut Value| value["later"] = 1.into();
    fixture.edit("store.counter", add);
    fixture.edit("tokens", |tokens| tokens.as_object_mut().unwrap().values_mut().for_each(add));
    fixture.site.start();
    fixture.honours_its_tokens();
    assert_eq!(fixture.output_of("waiting"), "script waiting blue\nsome input\n");
}

#[test]
fn a_newer_releases_directory_is_refused_and_not_a_byte_changes() {
    let mut fixture = Fixture::unpack(&archives()[0], None);
    let site = &mut fixture.site;
    // Each of these would have a start write something.
    site.options.extend(["--listen", "localhost:0", "--http", "127.0.0.1:0"].map(Into::into));
    fs::create_dir_all(site.dir.join("results/uploads/unfinished")).unwrap();
    for name in ["logs", "keeper"] {
        fs::rename(site.dir.join(name), site.dir.join(format!("newer-{name}"))).unwrap();
    }
    for name in ["agent.lock", "store.db-wal", "store.counter", "key"] {
        fs::remove_file(site.dir.join(name)).unwrap();
    }
    let store = File::options().write(true).open(site.dir.join("store.db")).unwrap();
    store.write_all_at(&1_000u32.to_be_bytes(), FORMAT_AT).unwrap();
    is_refused_untouched(site, Site::start_in_vain);
    is_refused_untouched(site, |site| site.run(&["start", "--listen", "127.0.0.1:0"]));
}

#[test]
fn so_is_one_whose_upgrade_is_still_only_in_the_stores_log() {
    let fixture = Fixture::unpack(&archives()[0], None);
    let site = &fixture.site;
    fs::create_dir_all(site.dir.join("results/uploads/unfinished")).unwrap();
    fs::remove_file(site.dir.join("listen")).unwrap();
    let (store, before) = (site.dir.join("store.db"), fs::read(site.dir.join("store.db")).unwrap());
    let sql = rusqlite::Connection::open(&store).unwrap();
    sql.set_db_config(rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true).unwrap();
    sql.execute_batch("PRAGMA locking_mode = EXCLUSIVE; PRAGMA user_version = 1000;").unwrap();
    drop(sql);
    assert!(fs::read(&store).unwrap() == before);
    is_refused_untouched(site, Site::start_in_vain);
}

#[test]
fn so_is_one_where_only_the_runners_files_are_newer() {
    let fixture = Fixture::unpack(&archives()[0], None);
    let site = &fixture.site;
    fs::create_dir_all(site.dir.join("results/uploads/unfinished")).unwrap();
    fs::remove_file(site.dir.join("store.db-wal")).unwrap();
    fs::write(site.dir.join("keeper/version"), "1000\n").unwrap();
    is_refused_untouched(site, Site::start_in_vain);
}

#[track_caller]
fn is_refused_untouched(site: &Site, start: impl Fn(&Site) -> Ran) {
    let contents = || -> BTreeMap<_, _> {
        let describe = |path: PathBuf| {
            let found = path.metadata().unwrap();
            (path.clone(), (found.mode(), found.modified().unwrap(), fs::read(path).ok()))
        };
        tree(&site.dir).into_iter().map(describe).collect()
    };
    let before = contents();
    let ran = start(site);
    ran.failed_with("a newer gridlb");
    ran.failed_with(" 1000, ");
    let after = contents();
    let changed: Vec<_> =
        before.keys().chain(after.keys()).filter(|&path| before.get(path) != after.get(path)).collect();
    assert!(changed.is_empty(), "{changed:?}");
}

impl Fixture {
    /// Into a directory whose path is as long as [`MADE_IN`], and takes its place in every file.
    fn unpack(archive: &Path, owner: Option<u32>) -> Self {
        let root =
            tempfile::Builder::new().prefix("gridlb-fixture.").rand_bytes(6).tempdir_in("/tmp").unwrap();
        tar::Archive::new(flate2::read::GzDecoder::new(File::open(archive).unwrap())).unpack(&root).unwrap();
        for path in tree(root.path()) {
            chown(&path, owner, owner).unwrap();
            let Ok(mut bytes) = fs::read(&path) else { continue };
            let places: Vec<_> =
                (0..bytes.len()).filter(|&at| bytes[at..].starts_with(MADE_IN.as_bytes())).collect();
            for &at in &places {
                bytes[at..][..MADE_IN.len()].copy_from_slice(root.path().as_os_str().as_encoded_bytes());
            }
            if !places.is_empty() {
                fs::write(path, bytes).unwrap();
            }
        }
        let mut site = Site::new(root.path(), "a", &["--cores", "3", "--config", "../site.toml"]);
        (site.binary, site.uid) = (root.path().join("gridlb"), owner);
        install_binary(&site.binary);
        Self { site, root }
    }

    /// The counter names the file that it was written to, which is how a copy is known.
    fn pass_for_the_original(&self) {
        let file = self.site.dir.join("store.counter").metadata().unwrap();
        let created = file.created().map(|time| time.duration_since(UNIX_EPOCH).unwrap().as_nanos() as u64);
        let birth = created.unwrap_or(file.ino());
        self.edit("store.counter", |counter| counter["birth"] = birth.into());
    }

    fn edit(&self, name: &str, change: impl FnOnce(&mut Value)) {
        let path = self.site.dir.join(name);
        let mut value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        change(&mut value);
        fs::write(path, value.to_string()).unwrap();
    }

    /// A job's id, a secret or a listing.
    fn note(&self, name: &str) -> String {
        fs::read_to_string(self.root.path().join("notes").join(name)).unwrap().trim().into()
    }

    #[track_caller]
    fn output_of(&self, name: &str) -> String {
        self.site.until_state(&self.note(name), State::Succeeded);
        self.site.ok(&["logs", &self.note(name)])
    }

    /// Of ended and held jobs, their output, tokens and credits. Each file is named by its command.
    fn gives_the_same_answers(&self, expect_change: fn(&mut Value)) {
        let answers = tree(&self.root.path().join("answers"));
        assert!(answers.len() > 20);
        for path in &answers[1..] {
            let command = path.file_name().unwrap().to_str().unwrap();
            let (then, now) =
                (fs::read_to_string(path).unwrap(), self.site.ok(&Vec::from_iter(command.split(' '))));
            if command.ends_with("--json") {
                let mut then = serde_json::from_str(&then).unwrap();
                expect_change(&mut then);
                still_says(&then, &serde_json::from_str(&now).unwrap(), command);
            } else {
                assert!(then == now, "{command}: {now}");
            }
        }
    }

    fn knows_its_grid(&self) {
        let sites = self.site.status().sites;
        let seen: Vec<_> = sites.iter().map(|site| (site.name.as_str(), site.state, site.cores)).collect();
        assert_eq!(seen, [("a", SiteState::Up, 3), ("b", SiteState::Unreachable, 1)]);
        assert_eq!(sites[1].labels["room"], "b");
        assert!(sites[1].addresses.is_empty(), "the agent would dial whatever has that address now");
        self.site.run(&["submit", "--site", "c", "--", "true"]).failed_with("no site named c");
        let away = self.site.until_state(&self.note("away"), State::Unreachable);
        assert_eq!(away.tasks[0].site.as_ref().unwrap().as_str(), "b");
    }

    fn honours_its_tokens(&self) {
        let me = |name| Web { secret: Some(self.note(name)), ..self.site.stranger() }.send("GET", "me", "");
        assert_eq!(me("token").json()["scope"], "full");
        assert_eq!(me("offspring-token").json()["scope"], "read");
        me("revoked-token").refused(401, "revoked");
        self.site.ok(&["token", "revoke", "laptop", "--user", "root"]);
        me("offspring-token").refused(401, "revoked");
    }

    /// Its own, and its part in another site's. Once they are over, they are listed for an hour from the start.
    fn keeps_its_reservation(&self) {
        let terms = |json: &str| {
            let all = serde_json::from_str::<Reservations>(json).unwrap().reservations.into_iter();
            Vec::from_iter(all.map(|it| (it.id.to_string(), it.user, it.cores, it.sites, it.start, it.end)))
        };
        let now = terms(&self.site.ok(&["reserve", "list", "--json"]));
        assert_eq!(now, terms(&self.note("reservations")));
        assert_eq!((now.len(), &now[0].0), (2, &self.note("reservation")));
    }

    fn finishes_its_jobs(&self) {
        let site = &self.site;
        assert_eq!(self.output_of("journalled"), "in the journal\n".repeat(2_000));
        assert_eq!(site.show(&self.note("journalled")).tasks[0].attempts, 1);
        assert_eq!(self.output_of("waiting"), "script waiting blue\nsome input\n");
        assert_eq!(fs::read_to_string(site.cwd.join("waiting/product")).unwrap(), "made\n");

        let lines = self.note("waiting-lines");
        let states: Vec<_> =
            site.until_state(&lines, State::Cancelled).tasks.iter().map(|task| task.state).collect();
        assert_eq!(states, [State::Succeeded, State::Cancelled, State::Succeeded]);
        assert_eq!(site.ok(&["logs", &format!("{lines}.3")]), "thrée\n");

        let learned = self.note("learned");
        let explained: Explanation =
            serde_json::from_str(&site.ok(&["explain", &learned, "--json"])).unwrap();
        let took = site.show(&self.note("lesson")).tasks[0].elapsed_seconds.unwrap();
        assert!((explained.expected_seconds.unwrap() - took).abs() < 0.01, "{explained:?} after {took}");

        site.ok(&["release", &self.note("held")]);
        assert_eq!(self.output_of("held"), "script held green\nsome input\n");
        assert_eq!(self.output_of("follower"), "made\nsome input\n");
        site.ok(&["retry", &self.note("cancelled")]);
        assert_eq!(self.output_of("cancelled"), "");

        let number = |id: String| id.parse::<api::JobRef>().unwrap().number.0;
        assert_eq!(number(site.submit(&[], "true")), number(learned) + 1);
    }

    /// It lasts a year, and after that the issuer still tells it from one that it has never made.
    fn honours_its_invitation(&self) {
        let old: InvitationToken = self.note("invitation").parse().unwrap();
        let addresses = vec![fs::read_to_string(self.site.dir.join("listen")).unwrap()];
        let token = InvitationToken { addresses, expires: WallTime::END, ..old }.to_string();
        let mut newcomer = Site::new(self.root.path(), "d", &["--cores", "0", "--join", &token]);
        if WallTime::from(SystemTime::now()) < old.expires {
            newcomer.start();
            assert_eq!(newcomer.status().sites.len(), 3);
        } else {
            newcomer.start_in_vain().failed_with("expired");
        }
    }
}

/// In a restored backup, a job that waited for any reason waits for its owner instead.
fn hold_after_rollback(answer: &mut Value) {
    if answer["state"] == "pending" && answer["reason_code"].is_string() {
        answer["reason_code"] = "held-after-rollback".into();
    }
}

/// A later build may add fields, and reword its reasons.
#[track_caller]
fn still_says(then: &Value, now: &Value, at: &str) {
    match (then, now) {
        (Value::Object(then), Value::Object(now)) => {
            for (key, then) in then {
                let (now, at) = (now.get(key).unwrap_or(&Value::Null), format!("{at}: {key}"));
                match key.as_str() {
                    "reason" => assert_eq!(then.is_null(), now.is_null(), "{at}"),
                    _ => still_says(then, now, &at),
                }
            }
        }
        (Value::Array(then), Value::Array(now)) if then.len() == now.len() => {
            then.iter().zip(now).for_each(|(then, now)| still_says(then, now, at));
        }
        _ => assert_eq!(then, now, "{at}"),
    }
}

fn archives() -> Vec<PathBuf> {
    let mut all = tree(Path::new(FIXTURES));
    all.retain(|path| path.extension().is_some_and(|extension| extension == "gz"));
    assert!(!all.is_empty());
    all
}

/// A path and all under it, in order.
fn tree(path: &Path) -> Vec<PathBuf> {
    let children = path.read_dir().into_iter().flatten().flat_map(|entry| tree(&entry.unwrap().path()));
    let mut all: Vec<_> = children.chain([path.into()]).collect();
    all.sort();
    all
}
