//! Checks that each statement in `docs/security.md` names a test that exists.

use std::path::Path;

use crate::layers::source_files;

#[test]
fn each_statement_names_exactly_one_test() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let files = ["src", "tests/integration"].into_iter().flat_map(|directory| source_files(&root.join(directory)));
    let sources: String = files.map(|file| std::fs::read_to_string(file).unwrap()).collect();

    let rows = include_str!("../docs/security.md").lines().filter(|line| line.starts_with("| "));
    let statements: Vec<_> = rows.filter(|row| !row.ends_with("| Test |")).collect();
    assert!(statements.len() > 40);

    for statement in statements {
        let last_cell = statement.strip_suffix("` |").and_then(|row| row.rsplit_once("| `"));
        let (_, test) = last_cell.unwrap_or_else(|| panic!("no test is named in {statement}"));
        assert_eq!(sources.matches(&format!("fn {test}")).count(), 1, "{test}");
    }
}
