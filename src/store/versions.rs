//! A test driver for values whose clones share pieces.

use fastrand::Rng;

const MAX_VERSION_COUNT: usize = 5;

/// Clones, modifies and drops versions of `value` in a seeded random order. Each version has its own copy of `model`.
/// `modify` applies one operation to both, and `assert_equal` compares every version with its model after each step.
pub fn run_version_model<V: Clone, M: Clone>(
    value: V,
    model: M,
    step_count: usize,
    mut modify: impl FnMut(&mut V, &mut M, &mut Rng),
    mut assert_equal: impl FnMut(&V, &M, &mut Rng),
) {
    let (mut versions, mut rng) = (vec![(value, model)], Rng::with_seed(step_count as u64));
    for _ in 0..step_count {
        let index = rng.usize(..versions.len());
        match rng.u8(..10) {
            0 if versions.len() < MAX_VERSION_COUNT => versions.push(versions[index].clone()),
            1 if versions.len() > 1 => drop(versions.swap_remove(index)),
            _ => {
                let (value, model) = &mut versions[index];
                modify(value, model, &mut rng);
            }
        }
        versions.iter().for_each(|(value, model)| assert_equal(value, model, &mut rng));
    }
}
