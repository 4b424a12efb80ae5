//! The manual is true: its commands run, its settings are accepted and its links lead somewhere.
//!
//! `docs/how-it-works/testing.md` describes the comments that mark a block.

mod links;
mod page;
mod reader;
mod reference;

use std::fs;

use page::{Block, Page};
use reader::Reader;

use crate::harness::Grid;

/// What the tests do with a block.
#[derive(Debug, PartialEq)]
enum Use<'a> {
    Run,
    Settings,
    File(&'a str),
    Output,
    Nothing,
}

fn use_of(block: &Block) -> Result<Use<'_>, String> {
    let marker = block.marker.as_deref().map(|marker| marker.split_once(": ").unwrap_or((marker, "")));
    match (block.language.as_str(), marker) {
        ("sh", None) => Ok(Use::Run),
        ("toml", None) => Ok(Use::Settings),
        ("text" | "json" | "yaml" | "ini" | "mermaid", None) => Ok(Use::Nothing),
        (_, None) => {
            Err(format!("{}: fence this block as sh or toml to have it checked, or as text", block.place))
        }
        ("sh" | "toml", Some(("not run", reason))) if !reason.is_empty() => Ok(Use::Nothing),
        (_, Some(("file", name))) if !name.is_empty() => Ok(Use::File(name)),
        ("text", Some(("output", ""))) => Ok(Use::Output),
        (_, Some(_)) => Err(format!("{}: see docs/how-it-works/testing.md for the markers", block.place)),
    }
}

fn follow(page: &Page) -> Result<(), String> {
    let (mut script, mut outputs) = (String::new(), Vec::new());
    let save = |name, text| format!("cat > {name} <<'END OF FILE'\n{text}END OF FILE\n");
    let mut first_command = None;
    for block in &page.blocks {
        match use_of(block)? {
            Use::Run => {
                first_command = first_command.or(block.text.split("gridlb ").nth(1));
                script += &reader::at_their_sites(&block.text);
            }
            Use::Settings => script += &save("site.toml", &block.text),
            Use::File(name) => script += &save(name, &block.text),
            Use::Output => outputs.push(block),
            Use::Nothing => {}
        }
    }
    let printed = match first_command {
        Some(command) if command.starts_with("start") => Reader::without_a_grid().run(&script),
        Some(_) => Reader::with_a_grid().run(&script),
        None if script.is_empty() => Ok(String::new()),
        None => Reader::without_a_grid().run(&script),
    };
    let printed = printed.map_err(|trace| format!("{} failed:\n{trace}", page.path.display()))?;
    match outputs.iter().find(|block| !printed.contains(&block.text)) {
        Some(block) => Err(format!("{} is not among what was printed:\n{printed}", block.place)),
        None => Ok(()),
    }
}

fn follow_all(with_curl: bool) {
    let calls_curl = |block: &Block| use_of(block) == Ok(Use::Run) && block.text.contains("curl ");
    let mut pages = page::manual();
    pages.retain(|page| page.blocks.iter().any(calls_curl) == with_curl);
    let faults: Vec<_> = pages.iter().filter_map(|page| follow(page).err()).collect();
    assert!(!pages.is_empty() && faults.is_empty(), "{}", faults.join("\n\n"));
}

#[test]
fn the_pages_run_as_printed() {
    follow_all(false);
}

#[test]
#[ignore = "a fresh machine has no curl; `.ci/run clients` installs it, and runs this"]
fn the_pages_that_call_curl_run_as_printed() {
    follow_all(true);
}

#[test]
fn a_page_fails_by_a_command_a_wrong_output_or_a_block_that_nothing_checks() {
    let fault = |blocks: &[(&str, Option<&str>, &str)]| {
        let blocks = blocks.iter().map(|&(language, marker, text)| Block {
            place: "here".into(),
            language: language.into(),
            marker: marker.map(Into::into),
            text: format!("{text}\n"),
        });
        follow(&Page { blocks: blocks.collect(), ..Page::default() }).unwrap_err()
    };
    assert!(fault(&[("sh", None, "server$ job=$(gridlb show 7 | cat)\ntrue")]).contains("there is no job"));
    assert!(fault(&[("sh", None, "echo one"), ("text", Some("output"), "two")]).contains("not among"));
    assert!(fault(&[("bash", None, "true")]).contains("fence this block"));
    assert!(fault(&[("sh", Some("not run"), "true")]).contains("markers"));
}

#[test]
fn an_agent_accepts_every_config_file() {
    let pages = page::manual();
    let blocks = pages.iter().flat_map(|page| &page.blocks);
    let files: Vec<_> = blocks.filter(|block| use_of(block) == Ok(Use::Settings)).collect();
    assert!(!files.is_empty());
    let tls = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    for block in files {
        println!("{}", block.place);
        let grid = Grid::empty();
        // Options replace the keys that name this machine's addresses and paths.
        let mut site = grid.prepare(&["--http", "127.0.0.1:0", "--share", grid.shared().to_str().unwrap()]);
        fs::write(site.home().join("fullchain.pem"), tls.cert.pem()).unwrap();
        fs::write(site.home().join("privkey.pem"), tls.signing_key.serialize_pem()).unwrap();
        site.configure(&block.text);
        site.start();
    }
}
