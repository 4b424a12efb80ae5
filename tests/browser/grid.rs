//! The grid at a glance.

use serde_json::json;

use crate::driver::{Browser, LEFT};
use crate::harness::{Grid, until_some};

fn name(at: usize) -> String {
    char::from(b'a' + at as u8).into()
}

/// Returns the master, once the tiles and the sites' tags agree with the grid.
fn shows_the_roles(browser: &Browser, grid: &Grid) -> usize {
    let shown = "['master', 'backup'].map((role) => [
        document.querySelector(`.tiles .${role} .value`)?.textContent,
        document.querySelector(`.sites li:has(.${role})`)?.dataset.key,
    ])";
    until_some("the page shows the roles", || {
        let (master, backup) = grid.roles()?;
        (browser.value(shown) == json!([master, backup?].map(|at| [name(at), name(at)]))).then_some(master)
    })
}

#[test]
fn load_flows_and_a_failover_show_as_they_happen() {
    let mut grid = Grid::of(&[2, 2, 2, 2]);
    let (master, _) = grid.settle();
    let others: Vec<_> = (0..4).filter(|&at| at != master).collect();
    let [viewer, from, to] = others[..] else { unreachable!() };
    let row = |at: usize, part: &str| format!(".sites li[data-key={}] {part}", name(at));

    // Before the page is opened, and between two sites that are not the one which serves it.
    let early = grid[from].submit(&["--site", &name(to), "--array", "1-2"], "true");
    grid[from].ok(&["wait", &early]);
    let browser = Browser::at(&grid[viewer]);
    browser.lists(".sites .name b", &["a", "b", "c", "d"]);
    browser.sees(".senders", &format!("{}2", name(from)));
    browser.sees(".takers", &format!("{}2", name(to)));
    browser.sees(".timeline li", "is master");

    grid[from].submit(&["--site", &name(to), "--array", "1-2"], &grid.gate("never").script());
    browser.sees(&row(to, ".reading"), "100%heavy");
    browser.sees(&row(to, "path.heavy:not([d=''])"), "");
    browser.click("summary", "as a table");
    browser.lists(".pairs td", &[&name(from), &name(to), "4", "2"]);
    browser.tab_to(".ruler");
    browser.press(LEFT);
    browser.sees(&row(to, ".cursor"), "%");

    let master = shows_the_roles(&browser, &grid);
    // A busy machine may have changed its master since, even to the site that serves the page.
    let viewer = if master == viewer { to } else { viewer };
    browser.open(grid[viewer].ok(&["dashboard"]).trim());
    browser.sees(".here", &name(viewer));
    grid[master].kill();
    browser.sees(".timeline li", &format!("took over from {}", name(master)));
    browser.sees(&row(master, ".reading"), "out of reach");
    browser.sees(".tiles .up", "3 of 4");
    shows_the_roles(&browser, &grid);
    browser.screenshot("failover");

    grid[master].start();
    browser.sees(".timeline li.returned b", &name(master));
    browser.sees(".tiles .up", "4 of 4");
    browser.click("button", "24 hours");
    browser.sees(".flows", "4 tasks in 24 hours");
    browser.finish();
}

#[test]
fn every_page_fits_a_phone_and_follows_the_dark_setting() {
    let mut grid = Grid::empty();
    let long = "a-site-whose-name-is-far-longer-than-anyone-would-choose";
    grid.add(&["--cores", "2", "--name", long]);
    let id = grid[0]
        .submit(&["--name", &"n".repeat(200), "--array", "1-30"], &format!("echo {}", "x".repeat(300)));
    grid[0].ok(&["wait", &id]);
    let browser = Browser::at(&grid[0]);
    let pages = [
        ("grid", "#/".into(), ".sites li", long),
        ("jobs", "#/jobs".into(), "td.state", "succeeded"),
        ("array", format!("#/jobs/{id}"), ".list td", "succeeded"),
        ("task", format!("#/jobs/{id}.1"), ".log pre", "xxx"),
    ];
    let lightness = "getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]";
    for (width, scheme, is_right) in [(360, "dark", "< 50"), (800, "light", "> 200")] {
        browser.emulate(width, 800, scheme);
        browser.until(&format!("{lightness} {is_right}"));
        for (name, hash, selector, text) in &pages {
            browser.go(hash);
            browser.sees(selector, text);
            browser.screenshot(&format!("{name}-{width}-{scheme}"));
            assert!(
                browser.value("document.documentElement.scrollWidth").as_u64() <= Some(width.into()),
                "{name}"
            );
        }
    }
    browser.finish();
}

#[test]
fn a_larger_grid_gets_a_box_that_finds_a_site() {
    let mut grid = Grid::of(&[1]);
    for _ in 0..11 {
        // They need only be members, and a dozen agents would starve a small machine.
        let at = grid.add(&["--cores", "1"]);
        grid[at].kill();
    }
    let browser = Browser::at(&grid[0]);
    browser.lists(".many .sites .name b", &Vec::from_iter((0..12).map(name)));
    browser.sees(".tiles .up", "1 of 12");
    browser.sees(".flows", "they gave no count");
    browser.fill(".sites input", "K");
    browser.lists(".sites .name b", &["k"]);
    browser.finish();
}

#[test]
fn queues_reservations_and_credits_show() {
    let mut grid = Grid::empty();
    let mut site = grid.prepare(&["--cores", "4"]);
    site.configure("grace = \"100ms\"\n[queues.physics]\nquota = 75\n");
    grid.enter(site);
    grid[0].submit(&["--array", "1-4"], "sleep 600");
    let browser = Browser::at(&grid[0]);
    browser.lists(".shares [data-key=default] .figure", &["4", "25%", "0"]);
    grid[0].submit(&["--queue", "physics", "--array", "1-5"], "sleep 600");
    browser.lists(".shares [data-key=physics] .figure", &["3", "75%", "2"]);
    browser.sees(".shares [data-key=default]", "3 suspended");
    grid[0].ok(&["reserve", "--cores", "2", "--for", "1h", "--from", "1d"]);
    grid[0].ok(&["credits", "grant", "<b>ada</b>", "12.5"]);
    browser.sees(".reservations", "booked");
    browser.lists(".credits td", &["<b>ada</b>@a", "0.00", "12.50"]);
    browser.emulate(1280, 1300, "light");
    browser.screenshot("sharing");
    browser.finish();
}
