//! Estimates how many bytes the versions of a huge value share.
//!
//! A *version* is one object. Its clone initially shares all but the directory with it, and as much with its other
//! *relatives* as it does. Whenever a write to either of two relatives releases a shared piece or record, they are
//! assumed to share that much less. That is exact for two versions. With more, the estimate can be too low, so that too
//! much is exempt until the retained version is dropped.
//!
//! The registry is global, because any thread may clone an object. It is locked only by writes that copy a piece.

use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, Weak};

use indexmap::IndexMap;

use super::{HUGE_VALUE_BYTES, MEMORY_SAMPLE_COUNT, SharedExemption};
use crate::store::record::WeakObject;
use crate::store::{Entry, Object, copy_on_write};

/// A version tracks this many relatives: the newest, which share the most with it.
const MAX_RELATIVE_COUNT: usize = 8;

struct Version {
    /// Keeps the object's address, which is the key in the registry, from being reused.
    object: WeakObject,
    /// Higher for a newer version.
    id: u64,
    /// The size of the shared pieces and records that writes to this version have released.
    released_bytes: usize,
    relatives: Vec<Relative>,
    exemption: Weak<SharedExemption>,
    /// The size of the version when it was last retained.
    retained_bytes: usize,
}

impl Version {
    fn is_retained(&self) -> bool {
        self.exemption.strong_count() > 0
    }

    fn is_in_keyspace(&self) -> bool {
        self.object.strong_count() > self.exemption.strong_count()
    }

    fn is_dropped(&self) -> bool {
        self.object.strong_count() == 0 && !self.is_retained()
    }
}

/// A link from one version to another that shares pieces with it.
#[derive(Clone, Copy)]
struct Relative {
    address: usize,
    id: u64,
    /// The shared bytes plus the `released_bytes` of both versions. A write therefore updates no link.
    base_bytes: usize,
}

/// The huge versions that are retained or have relatives, by the address of their object.
#[derive(Default)]
pub struct VersionRegistry {
    versions: IndexMap<usize, Version>,
    next_id: u64,
    /// The index at which the search for dropped versions continues.
    cleanup_index: usize,
}

pub fn lock_versions() -> MutexGuard<'static, VersionRegistry> {
    static REGISTRY: LazyLock<Mutex<VersionRegistry>> = LazyLock::new(Mutex::default);
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

impl VersionRegistry {
    fn get_or_insert(&mut self, object: WeakObject) -> &mut Version {
        self.remove_dropped_versions();
        self.next_id += 1;
        self.versions.entry(object.address()).or_insert_with(|| Version {
            object,
            id: self.next_id,
            released_bytes: 0,
            relatives: Vec::new(),
            exemption: Weak::new(),
            retained_bytes: 0,
        })
    }

    /// Examines more versions than one insertion adds, so that dropped versions cannot accumulate.
    fn remove_dropped_versions(&mut self) {
        for _ in 0..self.versions.len().min(4) {
            self.cleanup_index %= self.versions.len();
            if self.versions[self.cleanup_index].is_dropped() {
                self.versions.swap_remove_index(self.cleanup_index);
            } else {
                self.cleanup_index += 1;
            }
        }
    }

    /// Iterates over the relatives of `version` that are not dropped, each with the bytes that it shares with
    /// `version`.
    fn iter_relatives<'a>(&'a self, version: &'a Version) -> impl Iterator<Item = (&'a Version, usize)> {
        version.relatives.iter().filter_map(|link| {
            let relative = self.versions.get(&link.address).filter(|it| it.id == link.id && !it.is_dropped())?;
            Some((relative, link.base_bytes.saturating_sub(version.released_bytes + relative.released_bytes)))
        })
    }

    /// Makes the version at `address` a relative of the one at `owner_address`, with which it shares `shared_bytes`.
    fn add_relative(&mut self, owner_address: usize, address: usize, shared_bytes: usize) {
        let (owner, relative) = (&self.versions[&owner_address], &self.versions[&address]);
        let create_link = |(relative, shared_bytes): (&Version, usize)| Relative {
            address: relative.object.address(),
            id: relative.id,
            base_bytes: shared_bytes + owner.released_bytes + relative.released_bytes,
        };
        let mut links = Vec::from_iter(self.iter_relatives(owner).chain([(relative, shared_bytes)]).map(create_link));
        links.drain(..links.len().saturating_sub(MAX_RELATIVE_COUNT));
        self.versions[&owner_address].relatives = links;
    }

    fn add_clone(&mut self, original: WeakObject, clone: WeakObject, shared_bytes: usize) {
        let (original_address, clone_address) = (original.address(), clone.address());
        self.get_or_insert(original);
        self.get_or_insert(clone);
        let inherited_relatives = self
            .iter_relatives(&self.versions[&original_address])
            .map(|(relative, bytes)| (relative.object.address(), bytes.min(shared_bytes)));
        for (address, bytes) in Vec::from_iter(inherited_relatives.chain([(original_address, shared_bytes)])) {
            self.add_relative(clone_address, address, bytes);
            self.add_relative(address, clone_address, bytes);
        }
    }

    /// Returns a new reference to the exemption of `object`, whose size is `bytes`.
    pub fn add_holder(&mut self, object: WeakObject, bytes: usize) -> Arc<SharedExemption> {
        let version = self.get_or_insert(object);
        let exemption = version.exemption.upgrade().unwrap_or_default();
        (version.exemption, version.retained_bytes) = (Arc::downgrade(&exemption), bytes);
        exemption
    }

    /// Returns the exemption of the version at `address` and the bytes that it must cover, or `None` if the version is
    /// not retained. Pieces that only retained versions share are covered by the newest of them.
    pub fn estimate_exempt_bytes(&self, address: usize) -> Option<(Arc<SharedExemption>, usize)> {
        let version = self.versions.get(&address)?;
        let exempt_bytes = if version.is_in_keyspace() {
            0
        } else {
            let relatives = self.iter_relatives(version).filter(|(it, _)| it.is_in_keyspace() || it.id > version.id);
            version.retained_bytes.saturating_sub(relatives.map(|(_, shared_bytes)| shared_bytes).max().unwrap_or(0))
        };
        Some((version.exemption.upgrade()?, exempt_bytes))
    }
}

/// Records that `clone` shares the memory of `original`, except for the `copied_bytes` that its creation allocated.
pub fn record_clone(original: &Arc<dyn Object>, clone: WeakObject, copied_bytes: usize) {
    let bytes = original.estimate_memory_usage(MEMORY_SAMPLE_COUNT);
    if bytes > HUGE_VALUE_BYTES {
        lock_versions().add_clone(WeakObject::new(original), clone, bytes.saturating_sub(copied_bytes));
    }
}

/// Attributes [`copy_on_write::get_released_bytes`] to the value of `entry`. Call it after a write to that value.
#[cold]
pub fn record_write(entry: Option<&Entry>) {
    if let Some(object) = entry.and_then(Entry::downgrade_object)
        && let Some(version) = lock_versions().versions.get_mut(&object.address())
    {
        version.released_bytes += copy_on_write::get_released_bytes();
    }
}

/// Calls `write` on `entry`, and then [`record_write`]. For a write that does not go through a `KeyWriter`.
pub fn track_write<R>(entry: &mut Entry, write: impl FnOnce(&mut Entry) -> R) -> R {
    copy_on_write::reset_released_bytes();
    let result = write(entry);
    if copy_on_write::get_released_bytes() != 0 {
        record_write(Some(entry));
        copy_on_write::reset_released_bytes();
    }
    result
}
