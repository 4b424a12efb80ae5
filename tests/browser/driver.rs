//! One browser, driven over WebDriver. The page changes by itself, so every check waits until it holds.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};

use crate::harness::{Site, Web, until, until_some};

pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";
pub const ESCAPE: &str = "\u{e00c}";
pub const LEFT: &str = "\u{e012}";
pub const DOWN: &str = "\u{e015}";

/// Puts the elements that match a selector and contain some text in `found`.
const FIND: &str = "const found = [...document.querySelectorAll(arguments[0])]
    .filter((element) => element.checkVisibility() && element.textContent.includes(arguments[1]));";

pub struct Browser {
    web: Web,
    session: String,
    driver: Child,
    _home: tempfile::TempDir,
}

impl Browser {
    pub fn start() -> Self {
        let home = tempfile::tempdir().unwrap();
        // It takes one port for both IPv4 and IPv6, and gives up if either has it in use.
        let (driver, port) = until_some("chromedriver listens", || start_driver(home.path()));
        let web = Web { address: format!("127.0.0.1:{port}"), secret: None };
        let mut browser = Self { web, session: String::new(), driver, _home: home };
        let args = [
            "--headless",
            // Its sandbox starts neither as root nor in many containers, and it loads only our pages.
            "--no-sandbox",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.*, EXCLUDE localhost",
            "--window-size=1280,900",
        ];
        let wanted = json!({
            "goog:chromeOptions": {"args": args},
            "goog:loggingPrefs": {"browser": "SEVERE"},
        });
        let session = browser.call("", json!({"capabilities": {"alwaysMatch": wanted}}));
        browser.session = format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    /// Signed in with a new link from `gridlb dashboard`.
    pub fn at(site: &Site) -> Self {
        let browser = Self::start();
        browser.open(site.ok(&["dashboard"]).trim());
        browser.sees(".link", "Live");
        browser
    }

    pub fn open(&self, url: &str) {
        self.call("/url", json!({"url": url}));
    }

    pub fn go(&self, hash: &str) {
        self.run("location.hash = arguments[0]", json!([hash]));
    }

    #[track_caller]
    pub fn call(&self, command: &str, body: Value) -> Value {
        self.web.post(&format!("/session{}{command}", self.session), body)["value"].take()
    }

    /// Runs the body of a function, and awaits what it returns.
    #[track_caller]
    pub fn run(&self, script: &str, args: Value) -> Value {
        self.call("/execute/sync", json!({"script": script, "args": args}))
    }

    #[track_caller]
    pub fn value(&self, expression: &str) -> Value {
        self.run(&format!("return {expression}"), json!([]))
    }

    #[track_caller]
    pub fn until(&self, condition: &str) {
        until(condition, || self.value(condition) == true);
    }

    #[track_caller]
    pub fn sees(&self, selector: &str, text: &str) {
        self.find(selector, text, "return found.length > 0");
    }

    #[track_caller]
    pub fn sees_no(&self, selector: &str) {
        self.find(selector, "", "return found.length === 0");
    }

    /// Until the elements that match have just these texts.
    #[track_caller]
    pub fn lists(&self, selector: &str, texts: &[impl AsRef<str>]) {
        let wanted = json!(texts.iter().map(AsRef::as_ref).collect::<Vec<_>>());
        let script = format!("{FIND} return found.map((element) => element.textContent)");
        until(&format!("{selector} lists {wanted}"), || self.run(&script, json!([selector, ""])) == wanted);
    }

    /// Finds and clicks in one step, so that no update can move the target in between.
    #[track_caller]
    pub fn click(&self, selector: &str, text: &str) {
        let enabled = format!(":is({selector}):not([aria-disabled=true])");
        self.find(&enabled, text, "found[0]?.click(); return found.length > 0");
    }

    /// Replaces what is in a box, or chooses from a list, by typing.
    #[track_caller]
    pub fn fill(&self, selector: &str, text: &str) {
        self.find(selector, "", "found[0]?.focus(); found[0]?.select?.(); return found.length > 0");
        self.press(text);
    }

    pub fn press(&self, keys: &str) {
        let strokes =
            keys.chars().flat_map(|key| ["keyDown", "keyUp"].map(|way| json!({"type": way, "value": key})));
        let keyboard = json!({"type": "key", "id": "keyboard", "actions": strokes.collect::<Vec<_>>()});
        self.call("/actions", json!({"actions": [keyboard]}));
    }

    /// Presses Tab until such an element has the focus.
    #[track_caller]
    pub fn tab_to(&self, selector: &str) {
        until(&format!("Tab reaches {selector}"), || {
            self.press(TAB);
            self.run("return document.activeElement.matches(arguments[0])", json!([selector])) == true
        });
    }

    pub fn emulate(&self, width: u32, height: u32, scheme: &str) {
        let screen = json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 500});
        self.devtools("Emulation.setDeviceMetricsOverride", screen);
        let features = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        self.devtools("Emulation.setEmulatedMedia", features);
    }

    pub fn screenshot(&self, name: &str) {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("screenshots");
        let shot = self.devtools("Page.captureScreenshot", json!({}));
        let png = data_encoding::BASE64.decode(shot["data"].as_str().unwrap().as_bytes()).unwrap();
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(format!("{name}.png")), png).unwrap();
    }

    /// Fails if a script has thrown, or the page has broken its own policy. Failed requests are expected.
    #[track_caller]
    pub fn finish(self) {
        let log = self.call("/se/log", json!({"type": "browser"}));
        let errors: Vec<_> =
            log.as_array().unwrap().iter().filter(|line| line["source"] != "network").collect();
        assert!(errors.is_empty(), "{errors:#?}");
    }

    fn devtools(&self, command: &str, params: Value) -> Value {
        self.call("/goog/cdp/execute", json!({"cmd": command, "params": params}))
    }

    #[track_caller]
    fn find(&self, selector: &str, text: &str, then: &str) {
        let script = format!("{FIND} {then}");
        until(&format!("{selector} with {text:?}: {then}"), || {
            self.run(&script, json!([selector, text])) == true
        });
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // On another thread, as a second panic on this one would abort the test and leave its agents running.
        std::thread::scope(|scope| {
            let (browser, has_failed) = (&*self, std::thread::panicking());
            let farewell = scope.spawn(move || {
                if has_failed {
                    eprintln!("--- the page\n{}", browser.value("document.body.innerText").as_str().unwrap());
                    eprintln!("--- its console\n{:#}", browser.call("/se/log", json!({"type": "browser"})));
                }
                browser.web.send("DELETE", &format!("/session{}", browser.session), "");
            });
            let _ = farewell.join();
        });
        let _ = kill_process_group(Pid::from_child(&self.driver), Signal::KILL);
        let _ = self.driver.wait();
    }
}

fn start_driver(home: &Path) -> Option<(Child, u16)> {
    let mut command = Command::new("chromedriver");
    command.arg("--port=0").env("HOME", home).env("TMPDIR", home).process_group(0);
    let started = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
    let mut driver = started.expect("cannot run chromedriver: install chromium-driver");
    let port = BufReader::new(driver.stdout.as_mut().unwrap())
        .lines()
        .map_while(Result::ok)
        .find_map(|line| line.split_once("successfully on port ")?.1.trim_end_matches('.').parse().ok());
    if port.is_none() {
        let _ = driver.kill();
        let _ = driver.wait();
    }
    Some((driver, port?))
}
