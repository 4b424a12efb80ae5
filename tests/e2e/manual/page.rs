//! The manual's Markdown pages, read into their blocks, links and anchors.

// The e2e suite and the command line's own tests each use a part of this.
#![allow(dead_code)]

use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

#[derive(Default)]
pub struct Page {
    /// From the repository's root.
    pub path: PathBuf,
    pub blocks: Vec<Block>,
    /// Code within its sentences and tables.
    pub spans: Vec<String>,
    pub links: Vec<String>,
    pub anchors: Vec<String>,
}

pub struct Block {
    /// Its page and line.
    pub place: String,
    /// Empty unless its fence names one.
    pub language: String,
    /// The comment straight above it.
    pub marker: Option<String>,
    pub text: String,
}

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Those under `docs/`.
pub fn manual() -> Vec<Page> {
    fn under(dir: &Path) -> Vec<PathBuf> {
        let names = repository().join(dir).read_dir().unwrap().map(|entry| entry.unwrap().file_name());
        let paths = names.map(|name| dir.join(name));
        paths
            .flat_map(|path| if repository().join(&path).is_dir() { under(&path) } else { vec![path] })
            .collect()
    }
    let mut paths = under("docs".as_ref());
    paths.sort();
    paths.iter().filter(|path| path.extension().is_some_and(|end| end == "md")).map(Page::read).collect()
}

/// The manual, and the pages that lead into it.
pub fn all() -> Vec<Page> {
    manual()
        .into_iter()
        .chain(["README.md", "CONTRIBUTING.md", "examples/README.md"].map(Page::read))
        .collect()
}

/// Fails unless the page holds `body`, made from `source`. With `GRIDLB_REWRITE_DOCS` set, writes it instead.
#[track_caller]
pub fn expect_generated(page: &str, source: &str, body: &str) {
    const REWRITE: &str = "GRIDLB_REWRITE_DOCS=1 cargo test --bin gridlb --test e2e reference";
    let text =
        format!("<!-- Generated from {source}. Edit that, then run: {REWRITE} -->\n\n{}\n", body.trim_end());
    let path = repository().join(page);
    if std::env::var_os("GRIDLB_REWRITE_DOCS").is_some() {
        fs::write(&path, &text).unwrap();
    }
    let found = fs::read_to_string(path).unwrap_or_default();
    let difference = found.lines().zip(text.lines()).find(|(found, wanted)| found != wanted);
    assert!(found == text, "{page} is stale: run `{REWRITE}`\n{difference:#?}");
}

/// Help or a doc comment as one line of Markdown, fit for a table's cell.
pub fn cell(text: &str) -> String {
    let line = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let escape = |(at, part): (usize, &str)| match at % 2 {
        0 => part.replace('<', "&lt;").replace('*', "\\*").replace('~', "\\~"),
        _ => part.into(),
    };
    line.split('`').enumerate().map(escape).collect::<Vec<_>>().join("`").replace('|', "\\|")
}

impl Page {
    pub fn read(path: impl AsRef<Path>) -> Self {
        let source = fs::read_to_string(repository().join(&path)).unwrap();
        let mut page = Self { path: path.as_ref().into(), ..Self::default() };
        // The text since the latest heading or block began, and the latest comment with where it ended.
        let (mut text, mut comment) = (String::new(), None);
        for (event, range) in Parser::new_ext(&source, Options::ENABLE_TABLES).into_offset_iter() {
            match event {
                Event::Start(Tag::Heading { .. }) => text.clear(),
                Event::End(TagEnd::Heading(_)) => page.anchors.push(anchor(&text)),
                Event::Start(Tag::CodeBlock(kind)) => {
                    text.clear();
                    let line = 1 + source[..range.start].matches('\n').count();
                    let above = comment
                        .take()
                        .filter(|&(_, end)| source[end..range.start].trim_matches(' ').is_empty());
                    page.blocks.push(Block {
                        place: format!("{}:{line}", page.path.display()),
                        language: match kind {
                            CodeBlockKind::Fenced(language) => language.into_string(),
                            CodeBlockKind::Indented => String::new(),
                        },
                        marker: above.map(|(marker, _)| marker),
                        text: String::new(),
                    });
                }
                Event::End(TagEnd::CodeBlock) => page.blocks.last_mut().unwrap().text = text.clone(),
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.into_string())
                }
                Event::Html(html) => {
                    let inside = html.trim().strip_prefix("<!--").and_then(|rest| rest.strip_suffix("-->"));
                    comment = inside.map(|inside| (inside.trim().to_owned(), range.end));
                }
                Event::Code(code) => {
                    text += &code;
                    page.spans.push(code.into_string());
                }
                Event::Text(words) => text += &words,
                _ => {}
            }
        }
        page
    }
}

/// A heading's anchor, as GitHub makes it.
fn anchor(heading: &str) -> String {
    heading.to_lowercase().replace(' ', "-").replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
}
