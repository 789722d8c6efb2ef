//! The body and the seed inputs of each fuzz target.
//!
//! This is the module `ternkv::fuzz`. The fuzz package uses it, and the unit tests run every target briefly. No input
//! can access a socket or the contents of a file: the server runs in-process, and `include` is rejected.

pub mod acl;
pub mod bus;
pub mod config;
pub mod dispatch;
pub mod rdb;
pub mod resp;

pub struct FuzzTarget {
    /// Runs one input, and panics if it triggers a bug.
    pub run_input: fn(&[u8]),
    /// Returns valid inputs.
    pub build_seeds: fn() -> Vec<Vec<u8>>,
}

#[cfg(fuzzing)]
impl FuzzTarget {
    /// Writes the seeds to `corpus`, and their words to `dictionary`, in the directory `FUZZ_HOME`.
    pub fn write_corpus(&self) {
        let Some(fuzz_directory) = std::env::var_os("FUZZ_HOME").map(std::path::PathBuf::from) else { return };
        let mut dictionary = std::collections::BTreeSet::new();
        for (number, seed) in (self.build_seeds)().iter().enumerate() {
            std::fs::write(fuzz_directory.join(format!("corpus/seed-{number}")), seed).unwrap();
            for word in seed.split(u8::is_ascii_whitespace).filter(|word| (2..40).contains(&word.len())) {
                let escaped = String::from_iter(word.iter().map(|byte| format!("\\x{byte:02x}")));
                dictionary.insert(format!("\"{escaped}\"\n"));
            }
        }
        std::fs::write(fuzz_directory.join("dictionary"), String::from_iter(dictionary)).unwrap();
    }
}

#[test]
fn every_target_passes_on_seeds_and_mutated_seeds() {
    let mut rng = fastrand::Rng::with_seed(1);
    for target in [acl::TARGET, bus::TARGET, config::TARGET, dispatch::TARGET, rdb::TARGET, resp::TARGET] {
        let seeds = (target.build_seeds)();
        seeds.iter().step_by(seeds.len().div_ceil(200)).for_each(|seed| (target.run_input)(seed));
        for _ in 0..100 {
            let [mut input, other_seed] = [(); 2].map(|()| rng.choice(&seeds).unwrap().clone());
            let (splice_offset, other_seed_offset) = (rng.usize(..input.len()), rng.usize(..other_seed.len()));
            input.splice(
                splice_offset..splice_offset + 1,
                other_seed[other_seed_offset..].iter().copied().take(rng.usize(..12)),
            );
            (target.run_input)(&input);
        }
    }
}
