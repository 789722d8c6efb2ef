//! Wildcard expansion for `include`. `glob::glob` requires UTF-8 paths, so only the crate's pattern matcher is used.

use std::fs;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};

/// Returns the paths that `pattern` specifies, relative to `directory`. With a wildcard, returns only existing paths,
/// sorted.
pub(super) fn expand_pattern(directory: &Path, pattern: &Path) -> Vec<PathBuf> {
    let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
    let (mut paths, mut has_wildcard) = (vec![directory.to_owned()], false);
    for component in pattern.iter() {
        let text = component.to_string_lossy();
        // As in a shell, an unclosed bracket is a literal character.
        let Some(matcher) =
            text.contains(['*', '?', '[']).then(|| Pattern::new(&collapse_asterisks(&text)).ok()).flatten()
        else {
            paths.iter_mut().for_each(|path| path.push(component));
            continue;
        };
        let entries = paths.iter().flat_map(fs::read_dir).flatten().flatten();
        let matching_entries =
            entries.filter(|entry| matcher.matches_with(&entry.file_name().to_string_lossy(), options));
        (paths, has_wildcard) = (matching_entries.map(|entry| entry.path()).collect(), true);
    }
    paths.retain(|path| !has_wildcard || path.symlink_metadata().is_ok());
    paths.sort();
    paths
}

/// Replaces consecutive `*` with one: in POSIX, `**` is equivalent to `*`.
fn collapse_asterisks(pattern: &str) -> String {
    let mut characters = Vec::from_iter(pattern.chars());
    characters.dedup_by(|next, previous| (*previous, *next) == ('*', '*'));
    String::from_iter(characters)
}
