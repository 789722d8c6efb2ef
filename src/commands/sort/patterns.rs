//! The BY and GET patterns of SORT, which look up a key for each element.

use std::borrow::Cow;

use crate::engine::{Context, Result};
use crate::store::{
    BYTES_PER_WORK_UNIT, Key, PrefetchHint, Prefetcher, Slot, ValueType, compute_key_slot, find_hash_tag, string,
};

/// A [`LookupBatch`] is resolved when it has this many lookups, or key names of this total size.
pub const MAX_BATCH_LOOKUPS: usize = 2048;
const MAX_BATCH_NAME_BYTES: usize = 256 * 1024;
/// Fewer lookups than this are not prefetched.
const MIN_PREFETCHED_LOOKUPS: usize = 8;

/// A BY or GET pattern, which maps an element to a value.
#[derive(Clone, Copy)]
pub enum LookupPattern<'a> {
    /// `#`: the element itself.
    Element,
    /// A pattern without `*`, which yields no value.
    Constant,
    /// The string at the key `prefix*suffix` or, with `->field`, that field of the hash at that key.
    Key { prefix: &'a [u8], suffix: &'a [u8], field: Option<Key<'a>> },
}

impl<'a> LookupPattern<'a> {
    pub fn parse(text: &'a [u8]) -> Self {
        let Some(star_index) = memchr::memchr(b'*', text) else { return Self::Constant };
        let (prefix, rest) = (&text[..star_index], &text[star_index + 1..]);
        match memchr::memmem::find(rest, b"->").filter(|arrow_index| arrow_index + 2 < rest.len()) {
            Some(arrow_index) => {
                Self::Key { prefix, suffix: &rest[..arrow_index], field: Some(Key::new(&rest[arrow_index + 2..])) }
            }
            None => Self::Key { prefix, suffix: rest, field: None },
        }
    }

    /// Returns true if the pattern can produce a key outside `slot`.
    pub fn may_cross_slot(self, slot: Slot) -> bool {
        matches!(self, Self::Key { prefix, .. } if find_hash_tag(prefix).is_none() || compute_key_slot(prefix) != slot)
    }

    pub fn is_key(&self) -> bool {
        matches!(self, Self::Key { .. })
    }
}

/// The application of a pattern to an element.
struct Lookup<'e, 'p> {
    element: &'e [u8],
    pattern: &'p LookupPattern<'p>,
    /// The end of the key name in [`LookupBatch::key_names`].
    name_end: usize,
}

/// Lookups whose keys are prefetched and read together.
#[derive(Default)]
struct LookupBatch<'e, 'p> {
    lookups: Vec<Lookup<'e, 'p>>,
    key_names: Vec<u8>,
    /// The total size of the values that this and earlier batches have read from keys.
    value_bytes: usize,
}

impl<'e, 'p> LookupBatch<'e, 'p> {
    fn push(&mut self, element: &'e [u8], pattern: &'p LookupPattern) {
        if let LookupPattern::Key { prefix, suffix, .. } = pattern {
            [prefix, element, suffix].iter().for_each(|part| self.key_names.extend_from_slice(part));
        }
        self.lookups.push(Lookup { element, pattern, name_end: self.key_names.len() });
    }

    fn is_full(&self) -> bool {
        self.lookups.len() >= MAX_BATCH_LOOKUPS || self.key_names.len() >= MAX_BATCH_NAME_BYTES
    }

    /// Iterates over the key and the hash field, if any, of each lookup that has a [`LookupPattern::Key`].
    fn iter_keys(&self) -> impl Iterator<Item = (Key<'_>, Option<Key<'p>>)> {
        let mut name_start = 0;
        self.lookups.iter().filter_map(move |lookup| {
            let &LookupPattern::Key { field, .. } = lookup.pattern else { return None };
            let name = &self.key_names[std::mem::replace(&mut name_start, lookup.name_end)..lookup.name_end];
            Some((Key::new(name), field))
        })
    }

    /// Calls `visit` with the element and the value of each lookup, and clears the batch. No other function reads the
    /// keys that patterns produce.
    fn resolve(&mut self, cx: &mut Context, visit: &mut impl FnMut(&'e [u8], Option<&[u8]>) -> Result) -> Result {
        cx.fetch_keys(self.iter_keys().map(|(key, _)| key))?;
        let (mut hints, limit, mut value_bytes) = (Vec::new(), cx.inline_limit(), self.value_bytes);
        if self.lookups.len() >= MIN_PREFETCHED_LOOKUPS {
            hints.reserve(self.lookups.len());
            hints.extend(self.iter_keys().map(|(key, field)| PrefetchHint {
                member_hash: field.map_or(0, |field| field.hash),
                ..cx.engine.keyspace.create_prefetch_hint(cx.db, key)
            }));
        }
        let (mut prefetcher, mut keys) = (Prefetcher::new(&hints), self.iter_keys().enumerate());
        for &Lookup { element, pattern, .. } in &self.lookups {
            let value = match pattern {
                LookupPattern::Element => Some(element.into()),
                LookupPattern::Constant => None,
                LookupPattern::Key { .. } => keys.next().and_then(|(index, (key, field))| {
                    prefetcher.prefetch_up_to(&mut cx.engine.keyspace, hints.len().min(index + 1));
                    read_value(cx, key, field)
                }),
            };
            // The sizes of the values are not known in advance. No key has been modified yet.
            if let Some(value) = value.as_ref().filter(|_| pattern.is_key()) {
                value_bytes += value.len();
                limit.check_write(value_bytes / BYTES_PER_WORK_UNIT)?;
            }
            visit(element, value.as_deref())?;
        }
        drop(keys);
        self.value_bytes = value_bytes;
        self.lookups.clear();
        self.key_names.clear();
        Ok(())
    }
}

/// Returns the string at `key`, or `field` of the hash at `key`. A key of the wrong type counts as missing.
fn read_value<'v>(cx: &'v mut Context, key: Key, field: Option<Key>) -> Option<Cow<'v, [u8]>> {
    match field {
        // The lookup deletes an expired field and propagates the deletion, so a replay of STORE does not find the field
        // either.
        Some(field) => Some(cx.engine.keyspace.lookup_hash_field(cx.db, key, field)?.value.into()),
        None => Some(string::StringRef::from_entry(cx.lookup_read(key, ValueType::String).ok()??).read_all()),
    }
}

/// Calls `visit` with each of `elements` and its value for each of `patterns`, until it returns an error.
pub fn resolve_patterns<'e>(
    cx: &mut Context,
    mut elements: impl Iterator<Item = &'e [u8]>,
    patterns: &[LookupPattern],
    mut visit: impl FnMut(&'e [u8], Option<&[u8]>) -> Result,
) -> Result {
    if let [LookupPattern::Element] = patterns {
        return elements.try_for_each(|element| visit(element, Some(element)));
    }
    let mut batch = LookupBatch::default();
    for element in elements {
        for pattern in patterns {
            batch.push(element, pattern);
            if batch.is_full() {
                batch.resolve(cx, &mut visit)?;
            }
        }
    }
    batch.resolve(cx, &mut visit)
}
