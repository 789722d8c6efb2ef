//! ACL categories: those of Redis's core commands, followed by those that registered value types and modules define.

use std::ops::BitOr;
use std::sync::OnceLock;

use super::parse_flag_names;
use crate::store::ValueType;

/// The core categories, in the order in which Redis lists them.
const CORE_NAMES: &[&str] = &[
    "keyspace",
    "read",
    "write",
    "set",
    "sortedset",
    "list",
    "hash",
    "string",
    "array",
    "bitmap",
    "hyperloglog",
    "geo",
    "stream",
    "pubsub",
    "admin",
    "fast",
    "slow",
    "blocking",
    "dangerous",
    "connection",
    "transaction",
    "scripting",
];

/// The name and bit index of each category.
const CATEGORIES: &[(&str, u32)] = {
    const LIST: CategoryList = CategoryList::collect_categories();
    LIST.categories.split_at(LIST.len).0
};

/// The names of the categories that modules have added, for the bits after those of `CATEGORIES`. They are
/// process-wide, as modules are, and are never removed.
static MODULE_NAMES: [OnceLock<String>; u64::BITS as usize - CATEGORIES.len()] = [const { OnceLock::new() }; _];

/// Iterates over the names of all categories, each with its set.
fn iter_categories() -> impl Iterator<Item = (&'static str, AclCategories)> {
    let module_names = MODULE_NAMES.iter().map_while(|name| name.get().map(String::as_str));
    let names = CATEGORIES.iter().map(|&(name, _)| name).chain(module_names);
    names.enumerate().map(|(bit, name)| (name, AclCategories(1 << bit)))
}

/// A vector of categories that can be built at compile time.
struct CategoryList {
    categories: [(&'static str, u32); u64::BITS as usize],
    len: usize,
}

impl CategoryList {
    const fn collect_categories() -> Self {
        let (mut list, mut names, mut value_types) =
            (Self { categories: [("", 0); _], len: 0 }, CORE_NAMES, ValueType::ALL);
        while let [name, rest @ ..] = names {
            list.add_if_new(name);
            names = rest;
        }
        while let [value_type, rest @ ..] = value_types {
            if let Some(name) = value_type.descriptor().acl_category {
                list.add_if_new(name);
            }
            value_types = rest;
        }
        list
    }

    const fn add_if_new(&mut self, name: &'static str) {
        let mut index = 0;
        while index < self.len && !self.categories[index].0.eq_ignore_ascii_case(name) {
            index += 1;
        }
        if index == self.len {
            assert!(index < self.categories.len(), "AclCategories has no bit for another category");
            self.categories[index] = (name, index as u32);
            self.len += 1;
        }
    }
}

/// A set of ACL categories.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AclCategories(u64);

impl AclCategories {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(u64::MAX);
    pub const KEYSPACE: Self = Self::parse("keyspace");
    pub const READ: Self = Self::parse("read");
    pub const WRITE: Self = Self::parse("write");
    pub const PUBSUB: Self = Self::parse("pubsub");
    pub const ADMIN: Self = Self::parse("admin");
    pub const FAST: Self = Self::parse("fast");
    pub const SLOW: Self = Self::parse("slow");
    pub const BLOCKING: Self = Self::parse("blocking");
    pub const DANGEROUS: Self = Self::parse("dangerous");
    pub const SCRIPTING: Self = Self::parse("scripting");

    /// Parses space-separated category names, ignoring case. Panics on an unknown name.
    pub const fn parse(names: &str) -> Self {
        Self(parse_flag_names(names, CATEGORIES))
    }

    /// Returns the category called `name`, ignoring case.
    pub fn from_category_name(name: &[u8]) -> Option<Self> {
        let mut categories = iter_categories();
        categories
            .find(|(known_name, _)| name.eq_ignore_ascii_case(known_name.as_bytes()))
            .map(|(_, category)| category)
    }

    /// Adds the category `name`, which must not exist. Returns `None` if all bits are in use.
    pub fn add_module_category(name: &str) -> Option<Self> {
        let index = MODULE_NAMES.iter().position(|slot| slot.set(name.to_ascii_lowercase()).is_ok())?;
        Some(Self(1 << (CATEGORIES.len() + index)))
    }

    /// Iterates over the lowercase names of the categories in this set.
    pub fn iter_names(self) -> impl Iterator<Item = &'static str> {
        iter_categories().filter(move |&(_, category)| self.contains(category)).map(|(name, _)| name)
    }

    pub const fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// Returns true if this set has every category of `other`.
    pub fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// Returns true if this set has any category of `other`.
    pub fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

impl BitOr for AclCategories {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        self.union(other)
    }
}
