//! The list of jobs, and a job's page.

use api::State;
use serde_json::json;

use crate::driver::{Browser, DOWN, ENTER, ESCAPE, TAB};
use crate::harness::Grid;

const ROWS: &str = ".row-link";

fn ids(numbers: impl DoubleEndedIterator<Item = u32>) -> Vec<String> {
    numbers.rev().map(|number| format!("a-{number}")).collect()
}

#[test]
fn the_list_updates_filters_and_pages() {
    let grid = Grid::of(&[2]);
    let site = &grid[0];
    let browser = Browser::at(site);
    browser.click("nav a", "Jobs");
    browser.sees(".empty", "No job has been submitted");

    let gate = grid.gate("go");
    site.submit(&["--name", "slow & steady"], &gate.script());
    browser.sees("tr[data-key=a-1] .badge", "running");
    site.submit(&["--name", "broken"], "exit 1");
    let mut rest = vec!["wait".into()];
    rest.extend((3..=55).map(|number| site.submit(&["--name", &format!("fit-{number}")], "true")));
    site.ok(&rest.iter().map(String::as_str).collect::<Vec<_>>());
    browser.lists(ROWS, &ids(6..=55));
    browser.click("button", "Older");
    browser.lists(ROWS, &ids(1..=5));
    browser.screenshot("jobs");
    browser.click("button", "Newer");
    browser.lists(ROWS, &ids(6..=55));

    browser.fill("#name", "fit-1");
    browser.lists(ROWS, &ids(10..=19));
    browser.fill("#name", "w & s");
    browser.lists(ROWS, &["a-1"]);
    browser.call("/refresh", json!({}));
    browser.lists(ROWS, &["a-1"]);
    browser.fill("#user", "somebody-else");
    browser.sees(".empty", "No job matches");

    browser.go("#/jobs?state=failed");
    browser.lists(ROWS, &["a-2"]);
    browser.fill("#state", DOWN);
    browser.sees(".empty", "No job matches");
    browser.go("#/jobs?state=unfinished");
    browser.lists(ROWS, &["a-1"]);
    gate.open();
    browser.sees(".empty", "No job matches");
    browser.finish();
}

#[test]
fn a_job_explains_itself_streams_its_log_and_is_cancelled_and_retried() {
    let grid = Grid::of(&[0, 1]);
    let site = &grid[0];
    let (blocker, gate, never) = (grid.gate("blocker"), grid.gate("go"), grid.gate("never"));
    site.until_state(&site.submit(&[], &blocker.script()), State::Running);
    let script = format!(
        r"echo attempt $GRIDLB_ATTEMPT; echo oops >&2; {}; printf '10%%\r\033[32m100%%\033[0m é\n'; {}",
        gate.script(),
        never.script()
    );
    let id = site.submit(&["--name", "train"], &script);
    let browser = Browser::at(site);
    browser.go("#/jobs/a-99");
    browser.sees(".refusal", "there is no job a-99");
    browser.go(&format!("#/jobs/{id}"));
    browser.sees(".findings", "It waits for a site with 1 core");
    browser.sees(".obstacles", "b has no room");

    blocker.open();
    browser.lists(".log pre", &["attempt 1\n"]);
    browser.sees(".findings", "It moved to b");
    gate.open();
    browser.lists(".log pre", &["attempt 1\n100% é\n"]);
    browser.screenshot("job");
    browser.click("button", "stderr");
    browser.lists(".log pre", &["oops\n"]);
    browser.click("button", "stdout");

    browser.click("button.cancel", "Cancel");
    browser.click("dialog button", "Go back");
    browser.sees_no("dialog");
    assert_eq!(site.show(&id).summary.state, State::Running);
    browser.click("button.cancel", "Cancel");
    browser.click("dialog button", "Yes, cancel");
    browser.sees(".named .badge", "cancelled");
    assert_eq!(site.show(&id).summary.state, State::Cancelled);

    browser.click("button.retry", "Retry");
    browser.sees(".outcome", "Queued 1 task to run again");
    browser.lists(".log pre", &["attempt 2\n100% é\n"]);
    browser.finish();
}

#[test]
fn a_retry_after_an_edit_asks_which_files() {
    let grid = Grid::of(&[1]);
    let (site, script) = (&grid[0], grid[0].cwd.join("e.sh"));
    std::fs::write(&script, "false").unwrap();
    site.run(&["run", "e.sh"]);
    std::fs::write(&script, "true").unwrap();
    let browser = Browser::at(site);
    browser.go("#/jobs/a-1");
    browser.click("button.retry", "Retry");
    browser.sees("dialog", "was edited");
    browser.click("dialog button", "As they are now");
    browser.sees(".named .badge", "succeeded");
    browser.finish();
}

#[test]
fn all_of_it_works_by_keyboard() {
    let grid = Grid::of(&[3]);
    let (site, script) = (&grid[0], grid.gate("never").script());
    for name in ["other", "target-1", "target-2"] {
        site.submit(&["--name", name], &script);
    }
    let browser = Browser::at(site);
    browser.press("/");
    browser.until("document.activeElement.id === 'name'");
    browser.press("target");
    browser.lists(ROWS, &["a-3", "a-2"]);
    browser.press(&DOWN.repeat(2));
    browser.lists(":focus", &["a-2"]);

    // The focus stays with its job when the list changes around it.
    site.submit(&["--name", "target-3"], "true");
    browser.lists(ROWS, &["a-4", "a-3", "a-2"]);
    browser.press(ENTER);
    browser.lists("h1:focus", &["target-1"]);
    browser.tab_to("button.cancel[aria-disabled=false]");
    browser.press(ENTER);
    browser.lists("dialog :focus", &["Go back"]);
    browser.press(ESCAPE);
    browser.until("!document.querySelector('dialog')");
    browser.lists(":focus", &["Cancel"]);
    browser.press(ENTER);
    browser.lists("dialog :focus", &["Go back"]);
    browser.press(&[TAB, ENTER].concat());
    site.until_state("a-2", State::Cancelled);

    browser.press("g");
    browser.lists("h1:focus", &["Grid"]);
    browser.press("j");
    browser.lists("h1:focus", &["Jobs"]);
    browser.finish();
}

#[test]
fn a_million_tasks_and_a_long_log_make_a_small_page() {
    let grid = Grid::of(&[1]);
    let site = &grid[0];
    let script = format!("[ $GRIDLB_TASK_ID = 1 ] && seq 3000000 && exit 1; {}", grid.gate("never").script());
    let id = site.submit(&["--array", "1-1000000"], &script);
    let browser = Browser::at(site);
    let tasks =
        |indices: std::ops::RangeInclusive<u32>| Vec::from_iter(indices.map(|index| index.to_string()));
    browser.go("#/jobs");
    browser.sees(".tally", "1 of 1M");
    browser.click(ROWS, &id);
    browser.sees(".counts", "999,998pending");
    browser.lists(ROWS, &tasks(1..=20));
    browser.screenshot("million");
    browser.click("button", "Next");
    browser.lists(ROWS, &tasks(21..=40));
    browser.fill("input[name=index]", &format!("999991{ENTER}"));
    browser.lists(ROWS, &tasks(999_991..=1_000_000));
    assert!(browser.value("document.querySelectorAll('*').length").as_u64() < Some(1_000));

    browser.click(".tasks button", "failed");
    browser.lists(ROWS, &["1"]);
    browser.click(ROWS, "1");
    browser.sees(".log pre[data-empty='It wrote nothing to stderr.']", "");
    browser.click("button", "stdout");
    browser.sees(".log pre", "2999999\n3000000\n");
    browser.sees(".log", "This is the end of 21.8 MiB");
    assert!(browser.value("document.querySelector('.log pre').textContent.length").as_u64() < Some(1 << 20));

    browser.click(".crumbs a", &id);
    browser.sees(".counts", "1,000,000 tasks");
    browser.click("button.cancel", "Cancel");
    browser.sees("dialog", "This stops 999,999 unfinished tasks");
    browser.click("dialog button", "Yes, cancel");
    browser.sees(".counts", "999,999cancelled");
    browser.click("button", "Explain");
    browser.sees(".findings", "more, was cancelled");
    browser.finish();
}
