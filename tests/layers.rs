//! Checks the dependencies between modules:
//!
//! - A directory of `src` imports only from its own row of [`LAYERS`] and from earlier rows, in its tests too.
//! - No directories of `src` form a cycle, and neither do the modules inside one of [`ACYCLIC_DIRECTORIES`].
//!
//! Any test may use `commands::testing`, which exists only in tests.
//!
//! The checks parse the source as text: they examine each path that starts with `crate::` or `super::`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// The rows from `scripting` to `cluster` are the dependency order of the subsystems.
const LAYERS: &[&[&str]] = &[
    &["event_loop", "notifier", "protocol", "config"],
    &["rdb"],
    &["store", "net", "logging", "bio"],
    &["engine"],
    &["scripting", "modules"],
    &["persistence"],
    &["replication"],
    &["cluster"],
    &["subsystems"],
    &["commands"],
    &["io_threads", "process"],
    &["metrics", "resident_memory", "statistics"],
    &["main_thread"],
    &["cli", "bench"],
];

/// The directories whose modules, at any depth, must not depend on each other in a cycle.
const ACYCLIC_DIRECTORIES: &[&str] = &["config", "persistence"];

/// The source text of each module, by its path from the crate root.
type Sources = BTreeMap<Vec<String>, String>;

/// Maps each directory or module name to the names that it depends on.
type DependencyGraph = BTreeMap<String, BTreeSet<String>>;

fn find_layer(directory: &str) -> Option<usize> {
    LAYERS.iter().position(|row| row.contains(&directory))
}

fn list_rust_files(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let files = paths.flat_map(|path| if path.is_dir() { list_rust_files(&path) } else { vec![path] });
    files.filter(|path| path.extension().is_some_and(|extension| extension == "rs")).collect()
}

fn parse_module_path(relative_file_path: &str) -> Vec<String> {
    relative_file_path.trim_end_matches(".rs").split('/').filter(|part| *part != "mod").map(str::to_owned).collect()
}

/// Reads every module of `src` other than the crate roots.
fn read_sources() -> Sources {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let read_module = |file: PathBuf| {
        (parse_module_path(file.strip_prefix(&src).unwrap().to_str().unwrap()), fs::read_to_string(file).unwrap())
    };
    list_rust_files(&src)
        .into_iter()
        .map(read_module)
        .filter(|(path, _)| path != &["lib"] && path != &["main"])
        .collect()
}

fn remove_comments(source: &str) -> String {
    Vec::from_iter(source.lines().filter(|line| !line.trim_start().starts_with("//"))).join("\n")
}

fn split_identifiers(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character: char| !character.is_alphanumeric() && character != '_')
}

/// Returns the first segment of the path at the start of `text`, or of each path if `text` starts with a `{...}` group.
fn parse_first_segments(text: &str) -> Vec<&str> {
    fn parse_identifier(text: &str) -> &str {
        split_identifiers(text.trim_start()).next().unwrap()
    }
    if !text.starts_with('{') {
        return vec![parse_identifier(text)];
    }
    let (mut names, mut depth) = (Vec::new(), 0);
    for (offset, delimiter) in text.match_indices(['{', '}', ',']) {
        depth += i32::from(delimiter == "{") - i32::from(delimiter == "}");
        match (depth, delimiter) {
            (0, _) => break,
            (1, "{" | ",") => names.push(parse_identifier(&text[offset + 1..])),
            _ => {}
        }
    }
    names
}

/// Returns the names directly inside the module `parent` that `code` refers to. `code` is `depth` levels below
/// `parent`.
fn find_used_names<'a>(code: &'a str, parent: &[String], depth: usize) -> Vec<&'a str> {
    let absolute_prefix = parent.iter().fold("crate::".to_owned(), |prefix, name| format!("{prefix}{name}::"));
    let mut names = Vec::new();
    for prefix in [absolute_prefix, "super::".repeat(depth)] {
        let offsets = code.match_indices(&prefix).map(|(offset, _)| offset);
        let paths =
            offsets.filter(|&offset| !code[..offset].ends_with("super::")).map(|offset| &code[offset + prefix.len()..]);
        let paths = paths.filter(|path| !path.starts_with("commands::testing") && !path.starts_with("super::"));
        names.extend(paths.flat_map(parse_first_segments));
    }
    names
}

/// Returns the top-level directories that `source` refers to. `source` is a module `depth` levels below the crate root.
fn find_used_directories(source: &str, depth: usize) -> Vec<String> {
    let code = remove_comments(source);
    // In an inline test module, the crate root is one level further up.
    let mut names = find_used_names(&code, &[], depth);
    names.extend(find_used_names(&code, &[], depth + 1));
    let mut seen_names = BTreeSet::new();
    names.into_iter().filter(|name| find_layer(name).is_some() && seen_names.insert(*name)).map(str::to_owned).collect()
}

fn build_directory_graph(sources: &Sources) -> DependencyGraph {
    let mut graph = DependencyGraph::new();
    for (path, source) in sources {
        graph.entry(path[0].clone()).or_default().extend(find_used_directories(source, path.len()));
    }
    graph
}

/// Returns the dependencies among the child modules of `parent` and `parent`'s own code, which is named `mod`. A name
/// that `parent` imports or re-exports from a child counts as that child. Inline test modules are ignored.
fn build_module_graph(sources: &Sources, parent: &[String]) -> DependencyGraph {
    let get_code = |source: &str| remove_comments(source.split("#[cfg(test)]\nmod tests {").next().unwrap());
    let descendants = Vec::from_iter(sources.iter().filter(|(path, _)| path.starts_with(parent) && *path != parent));
    let children = BTreeSet::from_iter(descendants.iter().map(|(path, _)| path[parent.len()].as_str()));

    let parent_code = get_code(&sources[parent]);
    let (mut imported_names, mut parent_statements) = (BTreeMap::new(), Vec::new());
    for statement in parent_code.split(';') {
        let identifiers = Vec::from_iter(split_identifiers(statement).filter(|identifier| !identifier.is_empty()));
        match identifiers.iter().position(|&identifier| identifier == "use").map(|index| &identifiers[index + 1..]) {
            Some([child, names @ ..]) if children.contains(child) => {
                imported_names.extend(names.iter().map(|&name| (name, *child)));
            }
            _ => parent_statements.push(statement),
        }
    }
    let resolve_name = |name: &str| children.get(name).or(imported_names.get(name)).map(|child| child.to_string());

    let mut graph = DependencyGraph::new();
    for statement in parent_statements {
        let is_used =
            |identifier: &&str| !children.contains(identifier) || statement.contains(&format!("{identifier}::"));
        graph
            .entry("mod".to_owned())
            .or_default()
            .extend(split_identifiers(statement).filter(is_used).filter_map(resolve_name));
    }
    for (path, source) in descendants {
        let code = get_code(source);
        let names = find_used_names(&code, parent, path.len() - parent.len());
        let modules = names.into_iter().map(|name| resolve_name(name).unwrap_or_else(|| "mod".to_owned()));
        graph.entry(path[parent.len()].clone()).or_default().extend(modules);
    }
    graph
}

/// Returns a cycle of two or more names, formatted as `a -> b -> a`.
fn find_cycle(graph: &DependencyGraph) -> Option<String> {
    fn visit_name<'a>(
        graph: &'a DependencyGraph,
        name: &'a str,
        path: &mut Vec<&'a str>,
        visited: &mut BTreeSet<&'a str>,
    ) -> Option<String> {
        if let Some(start) = path.iter().position(|&ancestor| ancestor == name) {
            return Some(format!("{} -> {name}", path[start..].join(" -> ")));
        } else if !visited.insert(name) {
            return None;
        }
        path.push(name);
        let mut dependencies = graph.get(name).into_iter().flatten().filter(|dependency| *dependency != name);
        let cycle = dependencies.find_map(|dependency| visit_name(graph, dependency, path, visited));
        path.pop();
        cycle
    }
    let mut visited = BTreeSet::new();
    graph.keys().find_map(|name| visit_name(graph, name, &mut Vec::new(), &mut visited))
}

#[test]
fn no_directory_imports_from_a_later_layer() {
    let mut violations = Vec::new();
    for (path, source) in read_sources() {
        let layer = find_layer(&path[0]).unwrap_or_else(|| panic!("{} has no row in LAYERS", path[0]));
        let used_directories = find_used_directories(&source, path.len());
        let forbidden_directories = used_directories.iter().filter(|directory| find_layer(directory) > Some(layer));
        violations.extend(forbidden_directories.map(|directory| format!("{} uses {directory}", path.join("::"))));
    }
    assert!(violations.is_empty(), "{}", violations.join("\n"));
}

#[test]
fn directories_form_no_cycle() {
    assert_eq!(find_cycle(&build_directory_graph(&read_sources())), None);
}

#[test]
fn modules_of_acyclic_directories_form_no_cycle() {
    let sources = read_sources();
    let parents = sources.keys().filter(|path| ACYCLIC_DIRECTORIES.contains(&path[0].as_str()));
    let format_cycle = |parent: &Vec<String>| {
        Some(format!("{}: {}", parent.join("::"), find_cycle(&build_module_graph(&sources, parent))?))
    };
    let cycles = Vec::from_iter(parents.filter_map(format_cycle));
    assert!(cycles.is_empty(), "{}", cycles.join("\n"));
}

#[test]
fn every_import_syntax_is_detected() {
    let source = "
        //! See [`crate::cluster`].
        use crate::{
            engine::{Client, scripting},
            bio,
        };
        use super::modules;
        fn f() { crate::commands::run(super::super::store::KEY) }";
    assert_eq!(find_used_directories(source, 2), ["engine", "bio", "commands", "store"]);
}

fn create_sources(files: &[(&str, &str)]) -> Sources {
    files.iter().map(|(path, source)| (parse_module_path(path), source.to_string())).collect()
}

#[test]
fn cycle_between_directories_of_one_row_is_detected() {
    let files = [("modules/api.rs", "use crate::scripting::Vm;"), ("scripting/mod.rs", "use super::modules::Module;")];
    let find_directory_cycle = |files| find_cycle(&build_directory_graph(&create_sources(files)));
    assert_eq!(find_directory_cycle(&files).as_deref(), Some("modules -> scripting -> modules"));
    assert_eq!(find_directory_cycle(&files[..1]), None);
}

#[test]
fn cycle_between_modules_is_detected_through_every_kind_of_path() {
    let find_module_cycle = |log_source| {
        let sources = create_sources(&[
            (
                "disk/mod.rs",
                "mod load;\nmod log;\nmod save;\npub use load::Loader;\nuse save::Saver;\nstruct Disk(Saver);",
            ),
            ("disk/load.rs", "use super::log::Log;"),
            ("disk/save.rs", "use crate::disk::log::Log;"),
            ("disk/log/file.rs", log_source),
        ]);
        find_cycle(&build_module_graph(&sources, &["disk".to_owned()]))
    };
    for (log_source, expected_cycle) in [
        ("use super::super::load::Loader;", Some("load -> log -> load")),
        ("use crate::disk::{Loader, log};", Some("load -> log -> load")),
        ("fn save_log(_: super::super::Saver) {}", Some("log -> save -> log")),
        ("use crate::disk::Disk;", Some("log -> mod -> save -> log")),
        ("use super::Log; use super::super::super::load;", None),
        ("/// See [`crate::disk::Loader`].", None),
        ("#[cfg(test)]\nmod tests { use crate::disk::Loader; }", None),
    ] {
        assert_eq!(find_module_cycle(log_source).as_deref(), expected_cycle, "{log_source}");
    }
}
