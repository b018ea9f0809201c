//! Checks that imports follow the layout of `src/`, which `docs/architecture.md` explains.
//!
//! The tree says where code runs, and that stays true only while, for example, the agent imports nothing from the
//! servers. The test finds every path that starts with `crate::` or `super::`, and compares its two ends with
//! [`LAYERS`].

use std::path::{Path, PathBuf};

/// For a directory, its modules from the top down. A module may import from its own directory's lower rows only, so
/// modules that share a row know nothing of each other. Directories that are not listed have no rule inside them.
const LAYERS: [(&str, &[&[&str]]); 5] = [
    (
        "",
        &[
            &["security_page"],
            &["main", "fuzz", "layers", "compatibility"],
            &["cli"],
            &["admin"],
            &["control_plane", "gateway", "edge"],
            &["upgrade_api"],
            &["tunnel"],
            &["web", "pki"],
            &["net"],
            &["k8s"],
            &["keys", "parse", "timer", "disk"],
        ],
    ),
    ("admin", &[&["doctor"], &["convert", "egress"], &["revoke", "edge_services", "kubelet_proxies"], &["install"]]),
    ("control_plane", &[&["server"], &["api", "admission"], &["upgrade"], &["node", "nodeport"]]),
    (
        "edge",
        &[
            &["node_setup"],
            &["agent", "kubelet_proxy"],
            &["store", "kubeconfig", "name_servers", "offline_api", "proxy_status", "site_file", "summary_socket"],
            &["pod_state"],
        ],
    ),
    ("tunnel", &[&["tests"], &["server", "egress"], &["registry"], &["transport"]]),
];

/// A module or an item, as its path from the crate's root.
type ItemPath = Vec<String>;

pub fn source_files(directory: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in std::fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(source_files(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    files
}

/// The module of a file, given its path under `src/`.
fn module_of(file: &Path) -> ItemPath {
    let file = file.with_extension("");
    let parts = file.iter().map(|part| part.to_str().unwrap().to_owned());
    parts.filter(|part| part != "mod").collect()
}

/// Reads a path such as `a::{b, c::d}` from the start of `text`. Returns each path that it stands for, and the rest.
fn read_tree(text: &str) -> (Vec<ItemPath>, &str) {
    if let Some(mut rest) = text.trim_start().strip_prefix('{') {
        let mut paths = Vec::new();
        loop {
            let (branch, after_branch) = read_tree(rest.trim_start());
            paths.extend(branch);
            let end = after_branch.find([',', '}']).unwrap();
            rest = &after_branch[end + 1..];
            if after_branch[end..].starts_with('}') {
                return (paths, rest);
            }
        }
    }

    let name_length = text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len());
    let (name, rest) = text.split_at(name_length);
    if name.is_empty() {
        return (Vec::new(), rest);
    }
    let Some(rest) = rest.strip_prefix("::") else { return (vec![vec![name.to_owned()]], rest) };
    let (mut paths, rest) = read_tree(rest);
    if paths.is_empty() {
        paths.push(Vec::new());
    }
    paths.iter_mut().for_each(|path| path.insert(0, name.to_owned()));
    (paths, rest)
}

/// What the code of `module` refers to outside itself. Comments may link to anything.
fn imports(module: &[String], source: &str) -> Vec<ItemPath> {
    let mut code = String::new();
    let mut imports = Vec::new();
    let mut scope = module.to_vec();
    for line in source.lines().filter(|line| !line.trim_start().starts_with("//")) {
        // In an inline module of tests, which always ends its file, `super` is the file's own module.
        if line == "mod tests {" {
            imports.extend(paths_in(&scope, &std::mem::take(&mut code)));
            scope.push("tests".into());
        }
        code.extend([line, "\n"]);
    }
    imports.extend(paths_in(&scope, &code));
    imports
}

fn paths_in(scope: &[String], mut code: &str) -> Vec<ItemPath> {
    let mut found = Vec::new();
    while let Some(start) = ["crate::", "super::"].iter().filter_map(|root| code.find(root)).min() {
        let (paths, rest) = read_tree(&code[start..]);
        for path in paths {
            let mut absolute = scope.to_vec();
            for part in path {
                match part.as_str() {
                    "crate" => absolute.clear(),
                    "super" => drop(absolute.pop()),
                    _ => absolute.push(part),
                }
            }
            found.push(absolute);
        }
        code = rest;
    }
    found
}

fn row_of(directory: &str, name: &str) -> Option<usize> {
    let (_, rows) = LAYERS.iter().find(|(listed, _)| *listed == directory)?;
    rows.iter().position(|row| row.contains(&name))
}

fn is_allowed(importer: &[String], imported: &[String]) -> bool {
    let shared = importer.iter().zip(imported).take_while(|(ours, theirs)| ours == theirs).count();
    let directory = importer[..shared].join("/");
    let row = |path: &[String]| row_of(&directory, path.get(shared)?);
    match (row(importer), row(imported)) {
        (Some(importer_row), Some(imported_row)) => importer_row < imported_row,
        _ => true,
    }
}

#[test]
fn imports_point_down() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (mut checked, mut violations) = (0, Vec::new());
    for file in source_files(&root) {
        let module = module_of(file.strip_prefix(&root).unwrap());
        for (depth, name) in module.iter().enumerate() {
            let directory = module[..depth].join("/");
            let has_rule = LAYERS.iter().any(|(listed, _)| *listed == directory);
            assert!(!has_rule || row_of(&directory, name).is_some(), "add {} to LAYERS", file.display());
        }
        if module == ["layers"] {
            continue;
        }

        for import in imports(&module, &std::fs::read_to_string(&file).unwrap()) {
            checked += 1;
            if !is_allowed(&module, &import) {
                violations.push(format!("{} imports {}", module.join("::"), import.join("::")));
            }
        }
    }
    assert!(checked > 500, "only {checked} imports were found");
    assert!(violations.is_empty(), "{violations:#?}");
}

#[test]
fn import_from_above_or_from_the_same_row_is_found_however_it_is_written() {
    let agent = ["edge", "agent", "pods"].map(String::from);
    for (source, allowed) in [
        ("use crate::{keys, tunnel::transport::{self, wire}};", true),
        ("use super::super::store::key;", true),
        ("/// See [`crate::cli`].", true),
        ("use crate::{keys, control_plane::upgrade};", false),
        ("fn run() { crate::gateway::run() }", false),
        ("use super::super::kubelet_proxy::*;", false),
        ("use crate::edge::{\n    store,\n    node_setup::WorkingMode as Other,\n};", false),
    ] {
        assert_eq!(imports(&agent, source).iter().all(|import| is_allowed(&agent, import)), allowed, "{source}");
    }
}
