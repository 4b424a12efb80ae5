//! What users write stays text, and no other page can use the dashboard.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use api::State;
use serde_json::json;

use crate::driver::Browser;
use crate::harness::Grid;

const MARKUP: &str = r#""><img id=planted src=x onerror="window.ran=1"><script>window.ran=1</script>&amp;"#;

#[test]
fn markup_in_names_lines_labels_and_logs_stays_text() {
    let mut grid = Grid::empty();
    let label = "note=<b id='planted'>";
    grid.add(&["--cores", "1", "--label", label]);
    let site = &grid[0];
    std::fs::write(site.cwd.join("lines"), format!("{MARKUP}\n")).unwrap();
    let options = ["submit", "--name", MARKUP, "--require", label, "--each-line", "lines"];
    let id = site.ok(&[&options[..], &["--", "echo", MARKUP]].concat());
    let id = id.trim();
    let browser = Browser::at(site);
    let title = "document.querySelector('.who')?.title ?? ''";
    browser.until(&format!("({title}).includes({})", json!(label)));
    let places = [
        ("#/jobs".into(), vec!["td.name"]),
        (format!("#/jobs/{id}"), vec!["h1", ".details pre", "td.note"]),
        (format!("#/jobs/{id}.1"), vec!["h1", ".details code", ".log pre"]),
    ];
    for (hash, selectors) in places {
        browser.go(&hash);
        selectors.into_iter().for_each(|selector| browser.sees(selector, MARKUP));
        assert_eq!(browser.value("[document.getElementById('planted'), window.ran]"), json!([null, null]));
    }

    browser.run("location.hash = `#/jobs?name=${encodeURIComponent(arguments[0])}`", json!([MARKUP]));
    browser.lists(".row-link", &[id]);
    assert_eq!(browser.value("document.getElementById('name').value"), MARKUP);
    browser.finish();
}

#[test]
fn another_origin_can_neither_drive_nor_frame_it() {
    let grid = Grid::of(&[1]);
    let site = &grid[0];
    let id = site.submit(&[], &grid.gate("never").script());
    site.until_state(&id, State::Running);
    let browser = Browser::at(site);
    let dashboard = browser.value("location.origin");
    let token = browser.value("localStorage.getItem('gridlb-token')");

    // Another port of the same host is the nearest that an origin can be: it would share cookies.
    browser.open(&blank_page());
    let tries = "const [origin, id, token] = arguments;
        const cancel = `${origin}/api/v1/jobs/${id}/cancel`;
        const headers = {Authorization: `Bearer ${token}`};
        const outcome = (url, options) => fetch(url, options).then((answer) => answer.type, () => 'blocked');
        return Promise.all([
            outcome(cancel, {method: 'POST', mode: 'no-cors', credentials: 'include'}),
            outcome(cancel, {method: 'POST', headers}),
            outcome(`${origin}/api/v1/jobs`, {headers}),
            localStorage.length,
        ])";
    let outcomes = browser.run(tries, json!([dashboard, id, token]));
    assert_eq!(outcomes.as_array().unwrap()[1..], [json!("blocked"), json!("blocked"), json!(0)]);
    assert_eq!(site.show(&id).summary.state, State::Running);

    let frame = "const frame = Object.assign(document.createElement('iframe'), {src: arguments[0]});
        return new Promise((resolve) => document.body.append(Object.assign(frame, {onload: () => resolve()})))";
    browser.run(frame, json!([dashboard]));
    browser.call("/frame", json!({"id": 0}));
    assert_eq!(
        browser.value("[location.protocol, document.getElementById('bar')]"),
        json!(["chrome-error:", null])
    );
}

/// Serves it until the tests end.
fn blank_page() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            // A browser opens connections that it never uses.
            std::thread::spawn(move || {
                BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
                let head =
                    "HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nConnection: close\r\nContent-Length: 6";
                let _ = write!(stream, "{head}\r\n\r\n<body>");
            });
        }
    });
    url
}
