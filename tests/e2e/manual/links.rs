//! Every relative link leads to a file and to a heading in it, and every source path that is named exists.

use super::page::{self, Page, repository};

fn resolves(page: &Page, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').map_or((link, None), |(file, anchor)| (file, Some(anchor)));
    let target = if file.is_empty() { page.path.clone() } else { page.path.with_file_name(file) };
    repository().join(&target).exists()
        && anchor.is_none_or(|anchor| Page::read(&target).anchors.iter().any(|found| found == anchor))
}

#[test]
fn every_link_and_anchor_resolves() {
    let mut broken = Vec::new();
    for page in page::all() {
        let links = page.links.iter().filter(|link| !link.contains("://") && !resolves(&page, link));
        broken.extend(links.map(|link| format!("{}: {link}", page.path.display())));
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn every_source_path_exists() {
    let mut missing = Vec::new();
    for page in page::all() {
        for path in page.spans.iter().filter(|span| !span.contains([' ', '*'])) {
            let top =
                path.split_once('/').map(|(top, _)| top).filter(|top| !["", ".", "target"].contains(top));
            if top.is_some_and(|top| repository().join(top).is_dir()) && !repository().join(path).exists() {
                missing.push(format!("{}: {path}", page.path.display()));
            }
        }
    }
    assert!(missing.is_empty(), "{missing:#?}");
}

#[test]
fn the_index_lists_every_page() {
    let index = Page::read("docs/README.md");
    for page in page::manual().iter().filter(|page| page.path != index.path) {
        let name = page.path.strip_prefix("docs").unwrap().to_str().unwrap();
        assert!(index.links.iter().any(|link| link == name), "docs/README.md does not list {name}");
    }
}
