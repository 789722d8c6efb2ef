use std::collections::BTreeMap;

use fastrand::Rng;

use super::*;
use crate::store::fields::FieldType;
use crate::store::hash::{self, HashLimits, HashType};
use crate::store::versions::run_version_model;
use crate::store::{ExpiryUpdate, Key, allocator};

type Model = BTreeMap<Vec<u8>, BTreeMap<u8, u8>>;

const LIMITS: HashLimits = HashLimits { max_field_count: 2, max_value_len: 64 };

fn set_field(path_hash: &mut PathHash, path: &[u8], name: &[u8], value: &[u8]) {
    path_hash.edit_fields(path, |fields| hash::set_field(fields, Key::new(name), value, ExpiryUpdate::Keep, LIMITS));
}

fn generate_path(rng: &mut Rng) -> Vec<u8> {
    let parts: [&[u8]; _] = [b"a", b"b", b"\0", b"\xff", b"abc", b"abd"];
    (0..rng.usize(..5)).flat_map(|_| rng.choice(parts).unwrap()).copied().collect()
}

fn collect_paths(mut cursor: PathCursor) -> Vec<(Vec<u8>, BTreeMap<u8, u8>)> {
    let collect_fields = |fields| view_fields(fields).iter().map(|field| (field.name[0], field.value[0])).collect();
    std::iter::from_fn(|| cursor.next_path().map(|(path, fields)| (path.to_vec(), collect_fields(fields)))).collect()
}

fn assert_invariants(node: &Node) {
    let own_path_count = usize::from(node.get_fields().is_some());
    assert_eq!(node.path_count(), own_path_count + node.children().iter().map(Node::path_count).sum::<usize>());
    assert!(own_path_count == 1 || node.children().len() >= 2);
    assert!(node.children().is_sorted_by(|a, b| a.edge_byte() < b.edge_byte()));
    node.children().iter().for_each(assert_invariants);
}

fn modify_randomly(path_hash: &mut PathHash, model: &mut Model, rng: &mut Rng) {
    let existing_path = rng.choice(model.keys()).filter(|_| rng.bool()).cloned();
    let (path, name, value) = (existing_path.unwrap_or_else(|| generate_path(rng)), rng.u8(..4), rng.u8(..));
    match rng.u8(..10) {
        0 | 1 => {
            let (with_subpaths, old_count) = (rng.u8(..3) == 0, model.len());
            model.retain(|other, _| if with_subpaths { !other.starts_with(&path) } else { *other != path });
            let removed_count = path_hash.remove_paths(&path, with_subpaths).map_or(0, |paths| paths.path_count);
            assert_eq!(removed_count, old_count - model.len());
        }
        2 | 3 => {
            path_hash.edit_fields(&path, |fields| HashType::remove_member(fields, Key::new(&[name])));
            model.entry(path).or_default().remove(&name);
            model.retain(|_, fields| !fields.is_empty());
        }
        _ => {
            set_field(path_hash, &path, &[name], &[value]);
            model.entry(path).or_default().insert(name, value);
        }
    }
    path_hash.defragment_allocations(rng.u64(..40));
}

#[test]
fn versions_match_btree_map_model() {
    run_version_model(PathHash::default(), Model::new(), 1200, modify_randomly, |path_hash, model, rng| {
        if !model.is_empty() {
            assert_invariants(&path_hash.root);
        }
        assert_eq!(path_hash.total_work, path_hash.sum_subtree_work(b""));
        let query = generate_path(rng);
        assert_eq!(path_hash.get_fields(&query).map(HashRef::len), model.get(&query).map(BTreeMap::len));
        let prefix_lens = model.keys().filter(|path| query.starts_with(path)).map(Vec::len);
        assert!(path_hash.iter_prefixes(&query).map(|(len, _)| len).eq(prefix_lens));

        let prefix = &query[..rng.usize(..=query.len().min(2))];
        let mut expected = Vec::from_iter(model.clone().into_iter().filter(|(path, _)| path.starts_with(prefix)));
        assert_eq!(path_hash.count_paths(prefix), expected.len());
        assert_eq!(collect_paths(path_hash.create_cursor(prefix, None)), expected);
        expected.retain(|(path, _)| *path > query);
        assert_eq!(collect_paths(path_hash.create_cursor(prefix, Some(&query))), expected);
    });
}

#[test]
fn deep_tree_is_used_and_dropped_on_a_small_stack() {
    const DEPTH: usize = 2000;
    let use_deep_tree = || {
        let (mut path_hash, path) = (PathHash::default(), [b'a'; DEPTH]);
        (0..DEPTH).rev().for_each(|len| set_field(&mut path_hash, &path[..len], b"f", b"v"));
        let original = path_hash.clone();
        assert!(path_hash.remove_paths(&path[..DEPTH - 1], false).is_some());
        assert_eq!((path_hash.iter_prefixes(&path).count(), original.iter_prefixes(&path).count()), (DEPTH - 1, DEPTH));
    };
    std::thread::Builder::new().stack_size(64 * 1024).spawn(use_deep_tree).unwrap().join().unwrap();
}

#[test]
fn common_prefix_is_stored_once_and_a_write_copies_only_its_path() {
    let initial_bytes = allocator::get_thread_net_bytes();
    let get_allocated_bytes = || (allocator::get_thread_net_bytes() - initial_bytes) as usize;
    let (mut path_hash, prefix) = (PathHash::default(), "x".repeat(1000));
    (0..1000).for_each(|index| set_field(&mut path_hash, format!("{prefix}{index:03}").as_bytes(), b"f", b"v"));
    let (allocated_bytes, estimated_bytes) = (get_allocated_bytes(), path_hash.estimate_memory_usage(5));
    assert!(allocated_bytes < 60_000 && allocated_bytes.abs_diff(estimated_bytes) < 6000, "{estimated_bytes} bytes");

    let original = path_hash.clone();
    set_field(&mut path_hash, format!("{prefix}500").as_bytes(), b"f", b"w");
    let mut cursor = path_hash.defragment_allocations(0);
    while cursor != 0 {
        cursor = path_hash.defragment_allocations(cursor);
    }
    assert!(get_allocated_bytes() - allocated_bytes < 2000, "{} bytes", get_allocated_bytes() - allocated_bytes);
    assert_eq!(original.path_count(), 1000);
}
