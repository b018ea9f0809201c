//! Holds the imports to the table in `docs/architecture.md`.

use std::path::Path;

/// The modules of each row, from the top down.
fn layers() -> Vec<Vec<&'static str>> {
    let layout =
        include_str!("../docs/architecture.md").split("\n## ").find(|part| part.starts_with("Layout")).unwrap();
    let cells = layout.lines().filter_map(|row| row.split('|').nth(2)).skip(2);
    cells
        .map(|cell| cell.split('`').skip(1).step_by(2).map(|name| name.split(['/', '.']).next().unwrap()).collect())
        .collect()
}

fn source(path: &Path) -> String {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| source(&entry.unwrap().path())).collect(),
        Err(_) => std::fs::read_to_string(path).unwrap(),
    }
}

#[test]
fn imports_point_down() {
    let layers = layers();
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap();
        if ["fuzz", "layers"].contains(&module) {
            continue;
        }
        let depth = layers.iter().position(|layer| layer.contains(&module));
        let above = layers[..depth.unwrap_or_else(|| panic!("the table lacks {module}"))].concat();
        for import in source(&path).split("crate::").skip(1) {
            let end =
                if import.starts_with('{') { import.find(';') } else { import.find(|c: char| !c.is_alphabetic()) };
            let mut names = import[..end.unwrap()].split(|c: char| !c.is_alphabetic());
            assert_eq!(names.find(|name| above.contains(name)), None, "{module} imports from above");
        }
    }
}
