//! The improved raw estimator of Otmar Ertl, "New cardinality estimation algorithms for HyperLogLog sketches"
//! (arXiv:1702.01284), algorithm 6. It needs no correction tables at any size.

use std::f64::consts::LN_2;

use super::{INDEX_BITS, REGISTER_COUNT, Registers, compute_register_and_rank};

/// Number of hash bits that determine the rank.
const RANK_BITS: usize = 64 - INDEX_BITS as usize;

/// Estimates the number of distinct elements added to `registers`, with a standard error of 0.81%.
pub fn estimate_cardinality(registers: &Registers) -> i64 {
    // Adjacent registers are often equal. One histogram per lane avoids a dependency between their increments.
    let mut histograms = [[0_u16; 8]; 64];
    for ranks in registers.as_chunks::<8>().0 {
        ranks.iter().enumerate().for_each(|(lane, &rank)| histograms[usize::from(rank % 64)][lane] += 1);
    }
    estimate_from_histogram(histograms.map(|lanes| lanes.iter().sum()))
}

/// A HyperLogLog that is not stored. It keeps its histogram up to date, so an estimate reads no register.
pub struct Sketch {
    registers: Registers,
    rank_counts: [u16; 64],
}

impl Default for Sketch {
    fn default() -> Self {
        let rank_counts = std::array::from_fn(|rank| if rank == 0 { REGISTER_COUNT as u16 } else { 0 });
        Self { registers: [0; REGISTER_COUNT], rank_counts }
    }
}

impl Sketch {
    #[inline]
    pub fn add(&mut self, element: &[u8]) {
        let (index, rank) = compute_register_and_rank(element);
        if self.registers[index] < rank {
            self.rank_counts[usize::from(std::mem::replace(&mut self.registers[index], rank))] -= 1;
            self.rank_counts[usize::from(rank)] += 1;
        }
    }

    /// See [`estimate_cardinality`].
    pub fn estimate_cardinality(&self) -> usize {
        estimate_from_histogram(self.rank_counts) as usize
    }
}

/// `rank_counts` has the number of registers with each rank.
fn estimate_from_histogram(rank_counts: [u16; 64]) -> i64 {
    let rank_counts = rank_counts.map(f64::from);
    let register_count = REGISTER_COUNT as f64;
    let saturated_term = register_count * compute_tau(1.0 - rank_counts[RANK_BITS + 1] / register_count);
    let nonzero_rank_sum = rank_counts[1..=RANK_BITS].iter().rfold(saturated_term, |sum, count| (sum + count) * 0.5);
    (0.5 / LN_2 * register_count * register_count
        / (nonzero_rank_sum + register_count * compute_sigma(rank_counts[0] / register_count)))
    .round() as i64
}

/// Ertl's sigma function: the correction for the `fraction` of registers that are zero.
fn compute_sigma(fraction: f64) -> f64 {
    if fraction == 1.0 {
        return f64::INFINITY;
    }
    let (mut power, mut weight) = (fraction, 0.5);
    sum_series(fraction, || {
        power *= power;
        weight *= 2.0;
        power * weight
    })
}

/// Ertl's tau function: the correction for saturated registers, given the `fraction` of unsaturated ones.
fn compute_tau(fraction: f64) -> f64 {
    if fraction == 0.0 || fraction == 1.0 {
        return 0.0;
    }
    let (mut root, mut weight) = (fraction, 1.0);
    let sum = sum_series(1.0 - fraction, || {
        root = root.sqrt();
        weight *= 0.5;
        -(1.0 - root).powi(2) * weight
    });
    sum / 3.0
}

/// Adds terms to `sum` until a term no longer changes it.
fn sum_series(mut sum: f64, mut next_term: impl FnMut() -> f64) -> f64 {
    loop {
        let next_sum = sum + next_term();
        if next_sum == sum {
            return sum;
        }
        sum = next_sum;
    }
}
