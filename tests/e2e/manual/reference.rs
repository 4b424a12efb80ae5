//! The pages of the reference that come from a running agent: its routes and its settings.

use std::collections::BTreeSet;
use std::fs;

use serde_json::Value;

use super::page::{cell, expect_generated, repository};
use crate::harness::Grid;

const ROUTES: &str = "# HTTP routes

[The HTTP API](../jobs/api.md) shows how to call these. An agent describes each body and answer in full, under the same
names, at `/api/v1/openapi.json`. `{id}` is a job (`lab-42` or `42`) or a task (`lab-42.7`).

| Route | Does | Query | Body | Answer |
| --- | --- | --- | --- | --- |
";

fn entries(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// A schema's type in a few words. That it may be null goes unsaid.
fn kind(schema: &Value) -> String {
    let mut types = items(&schema["type"]).chain([&schema["type"]]).filter_map(Value::as_str);
    match (schema["$ref"].as_str(), schema["oneOf"].get(0), types.next()) {
        (Some(path), ..) => format!("`{}`", path.rsplit('/').next().unwrap()),
        (_, Some(first), _) => kind(first),
        (.., Some("array")) => format!("list of {}", kind(&schema["items"])),
        (.., other) => other.unwrap_or_default().into(),
    }
}

fn content(message: &Value) -> String {
    let describe = |(media, body): (&String, &Value)| match media.as_str() {
        "application/json" => kind(&body["schema"]),
        _ => media.clone(),
    };
    entries(&message["content"]).map(describe).collect()
}

fn parameter(document: &Value, parameter: &Value) -> String {
    let schema = &parameter["schema"];
    let named = schema["$ref"].as_str().and_then(|path| document.pointer(path.strip_prefix('#')?));
    let values: Vec<_> = items(&named.unwrap_or(schema)["enum"]).filter_map(Value::as_str).collect();
    let name = parameter["name"].as_str().unwrap();
    match parameter["description"].as_str() {
        Some(meaning) => format!("`{name}`: {}", cell(meaning.trim_end_matches('.'))),
        None if values.is_empty() => format!("`{name}`"),
        None => format!("`{name}`: {}", values.join(", ")),
    }
}

fn route(document: &Value, path: &str, method: &str, call: &Value) -> String {
    let words: Vec<_> = ["summary", "description"].iter().filter_map(|key| call[key].as_str()).collect();
    let query = items(&call["parameters"]).filter(|parameter| parameter["in"] == "query");
    let query: Vec<_> = query.map(|one| parameter(document, one)).collect();
    format!(
        "| `{} {path}` | {} | {} | {} | {} |\n",
        method.to_uppercase(),
        cell(words.join(". ").trim_end_matches('.')),
        query.join("<br>"),
        content(&call["requestBody"]),
        content(&call["responses"]["200"]),
    )
}

#[test]
fn the_routes_are_those_of_the_openapi_document() {
    let grid = Grid::of(&[0]);
    let document: Value = serde_json::from_str(&grid[0].http("GET", "openapi.json", "").1).unwrap();
    let mut text = ROUTES.to_owned();
    for (path, methods) in entries(&document["paths"]) {
        text.extend(entries(methods).map(|(method, call)| route(&document, path, method, call)));
    }
    text += "\n## A new job\n\nThe fields of `NewJob`.\n\n| Field | Type | Meaning |\n| --- | --- | --- |\n";
    for (name, field) in entries(&document["components"]["schemas"]["NewJob"]["properties"]) {
        let meaning = field["description"].as_str().or(field["oneOf"][0]["description"].as_str());
        let meaning = cell(meaning.unwrap_or_default().trim_end_matches('.'));
        text += &format!("| `{name}` | {} | {meaning} |\n", kind(field));
    }
    expect_generated(
        "docs/reference/routes.md",
        "the doc comments in site-agent/src/http and api/src",
        &text,
    );
}

/// The keys that the agent says it expected, when it refuses an unknown one in the table that `prefix` leads to.
fn accepted(prefix: &str) -> BTreeSet<String> {
    let grid = Grid::empty();
    let mut site = grid.prepare(&[]);
    site.configure(&format!("{prefix}unheard_of = 1"));
    let refusal = site.start_in_vain().stderr;
    let (_, keys) = refusal.split_once("unknown field `unheard_of`, expected").expect(&refusal);
    keys.lines().next().unwrap().split('`').skip(1).step_by(2).map(|key| format!("{prefix}{key}")).collect()
}

#[test]
fn the_settings_are_those_that_an_agent_accepts() {
    let page = fs::read_to_string(repository().join("docs/reference/settings.md")).unwrap();
    let first_cells = page.lines().filter_map(|line| line.strip_prefix('|')?.split('|').next());
    let listed: BTreeSet<_> =
        first_cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).map(String::from).collect();

    let tables: BTreeSet<_> = listed.iter().filter_map(|key| Some(&key[..=key.rfind('.')?])).collect();
    let mut known = accepted("");
    for table in tables {
        known.remove(table.split('.').next().unwrap());
        known.extend(accepted(table));
    }
    let differing: Vec<_> = listed.symmetric_difference(&known).collect();
    assert!(differing.is_empty(), "add these to docs/reference/settings.md, or take them out: {differing:?}");
}
