//! Argument parsing, sampling and reply formats shared by HRANDFIELD, SRANDMEMBER and ZRANDMEMBER.
//!
//! ```text
//! let sample = SampleRequest::parse(args, Some("WITHVALUES"))?;
//! let mut rng = cx.engine.keyspace.rng.fork();
//! sample.write_reply(population, &mut rng, reply)
//! ```

use std::collections::HashSet;
use std::hash::Hash;

use fastrand::Rng;

use crate::engine::{Args, Error, Result};
use crate::protocol::{Reply, ToBulk};

/// With a negative count, a short request can produce an arbitrarily large reply. These constants limit its element
/// count and size.
pub const MAX_SAMPLE_ELEMENTS: u64 = 10_000_000;
const MAX_SAMPLE_REPLY_BYTES: usize = 512 << 20;
pub const REPLY_TOO_LARGE_ERROR: Error = Error::new("ERR value is out of range, the reply would be too large");

/// A non-empty collection to sample from.
pub trait Population {
    /// The field name or member, which uniquely identifies an element.
    type Name: ToBulk + Copy + Eq + Hash;
    /// The element's associated value or score, or `()`.
    type Value: Copy;

    fn element_count(&self) -> usize;

    /// Returns true if [`Population::pick_random`] requires a linear scan.
    fn is_packed(&self) -> bool;

    fn iter_elements(&self) -> impl Iterator<Item = (Self::Name, Self::Value)>;

    /// Returns a uniformly random element.
    fn pick_random(&self, rng: &mut Rng) -> (Self::Name, Self::Value);

    /// Writes the value that follows a name under WITHVALUES or WITHSCORES.
    fn write_value(value: Self::Value, reply: &mut Reply);
}

/// The parsed arguments of a sampling command.
#[derive(Clone, Copy)]
pub struct SampleRequest {
    /// The number of distinct elements, or, if negative, of elements sampled with replacement. `None` returns one
    /// element without an array.
    count: Option<i64>,
    with_values: bool,
}

impl SampleRequest {
    /// Parses `key [count [OPTION]]`. `values_option` is the keyword that requests values, if the command has one.
    pub fn parse(args: &Args, values_option: Option<&str>) -> Result<Self> {
        if values_option.is_none() && args.len() > 3 {
            return Err(Error::SYNTAX);
        }
        let count = (args.len() > 2).then(|| args.parse_integer_in_range(2, -i64::MAX..=i64::MAX)).transpose()?;
        let with_values = args.len() == 4 && values_option.is_some_and(|keyword| args.is_keyword(3, keyword));
        if args.len() > 3 && !with_values {
            return Err(Error::SYNTAX);
        }
        if with_values && count.is_some_and(|count| count.abs() > i64::MAX / 2) {
            return Err(Error::new("ERR value is out of range"));
        }
        Ok(Self { count, with_values })
    }

    /// Estimates the work of sampling from `element_count` small elements.
    #[inline]
    pub fn estimate_work(self, element_count: usize) -> usize {
        /// A random pick has cache misses that a scan would prefetch.
        const PICK_WORK: usize = 4;
        let count = self.count.unwrap_or(1);
        usize::try_from(count)
            .map_or(count.unsigned_abs() as usize, |count| count.min(element_count))
            .saturating_mul(PICK_WORK)
    }

    /// Samples `population` (`None` if the key does not exist) and writes the complete reply.
    pub fn write_reply<P: Population>(self, population: Option<P>, rng: &mut Rng, reply: &mut Reply) -> Result {
        match (population, self.count) {
            (None, None) => reply.write_null(),
            (None, Some(_)) => reply.write_array_len(0),
            (Some(population), None) => reply.write_bulk(population.pick_random(rng).0),
            (Some(population), Some(count @ 0..)) => {
                self.write_distinct_sample(&population, count as usize, rng, reply)
            }
            (Some(population), Some(count)) => {
                return self.write_sample_with_replacement(&population, count.unsigned_abs(), rng, reply);
            }
        }
        Ok(())
    }

    fn write_distinct_sample<P: Population>(self, population: &P, count: usize, rng: &mut Rng, reply: &mut Reply) {
        let population_size = population.element_count();
        let mut needed_count = count.min(population_size);
        self.write_header(needed_count, reply);
        if is_full_scan_cheaper(population, needed_count) {
            // Selection sampling: taking each element with probability `needed_count / remaining_count` makes every
            // subset equally likely.
            for (element, remaining_count) in population.iter_elements().zip((1..=population_size).rev()) {
                if rng.usize(..remaining_count) < needed_count {
                    needed_count -= 1;
                    self.write_element::<P>(element, reply);
                }
                if !reply.flush_full_chunk() {
                    break;
                }
            }
            return;
        }
        let mut seen_names = HashSet::with_capacity_and_hasher(needed_count, ahash::RandomState::new());
        while seen_names.len() < needed_count && reply.flush_full_chunk() {
            let element = population.pick_random(rng);
            if seen_names.insert(element.0) {
                self.write_element::<P>(element, reply);
            }
        }
    }

    fn write_sample_with_replacement<P: Population>(
        self,
        population: &P,
        count: u64,
        rng: &mut Rng,
        reply: &mut Reply,
    ) -> Result {
        if count > MAX_SAMPLE_ELEMENTS {
            return Err(REPLY_TOO_LARGE_ERROR);
        }
        let (count, reply_start, mut may_fail) = (count as usize, reply.len(), true);
        let all_elements: Vec<_> =
            if is_full_scan_cheaper(population, count) { population.iter_elements().collect() } else { Vec::new() };
        self.write_header(count, reply);
        for written_count in 1..=count {
            let element = if all_elements.is_empty() {
                population.pick_random(rng)
            } else {
                all_elements[rng.usize(..all_elements.len())]
            };
            self.write_element::<P>(element, reply);
            // The total size is extrapolated until the first chunk is sent, after which the command cannot fail.
            let written_bytes = reply.len() - reply_start;
            if may_fail && count > 1 && written_bytes / written_count > MAX_SAMPLE_REPLY_BYTES / count {
                if written_bytes > MAX_SAMPLE_REPLY_BYTES / 16 {
                    return Err(REPLY_TOO_LARGE_ERROR);
                }
            } else if !reply.flush_full_chunk() {
                break;
            }
            may_fail &= reply.len() - reply_start == written_bytes;
        }
        Ok(())
    }

    fn write_header(self, count: usize, reply: &mut Reply) {
        reply.write_array_len(if self.with_values && !reply.is_resp3() { count * 2 } else { count });
    }

    fn write_element<P: Population>(self, (name, value): (P::Name, P::Value), reply: &mut Reply) {
        if self.with_values && reply.is_resp3() {
            reply.write_array_len(2);
        }
        reply.write_bulk(name);
        if self.with_values {
            P::write_value(value, reply);
        }
    }
}

/// Returns true if one scan of all elements costs less than `count` random picks.
fn is_full_scan_cheaper(population: &impl Population, count: usize) -> bool {
    (count > 1 && population.is_packed()) || count > population.element_count() / 4
}
