//! The redis.conf format: on each line a name and its words, or a comment that starts with `#`.

use std::path::Path;

use super::load::{Directive, LoadError, Place};
use crate::protocol::words;

/// Passes each directive of `text` to `apply`.
pub(super) fn read(
    path: &Path,
    text: &str,
    apply: &mut dyn FnMut(Directive) -> Result<(), LoadError>,
) -> Result<(), LoadError> {
    for (index, line) in text.lines().enumerate() {
        let line = line.trim_ascii();
        let place = Place::Line(path.to_owned(), index + 1);
        // Otherwise a file with CR line ends would be one line, and be skipped whole if it began with a comment.
        if line.contains('\r') {
            return Err(place.error("a line ends with CR alone; save the file with LF or CRLF line ends"));
        }
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let mut words = split_words(line).map_err(|reason| place.error(reason))?.into_iter();
        let name = words.next().unwrap_or_default();
        apply(Directive { place, name, words: words.collect() })?;
    }
    Ok(())
}

/// Splits a line at white space, honouring quotes.
pub(super) fn split_words(line: &str) -> Result<Vec<String>, &'static str> {
    let text = |word| String::from_utf8(word).map_err(|_| "the \\x escapes do not form UTF-8 text");
    words::split(line.as_bytes())?.into_iter().map(text).collect()
}
