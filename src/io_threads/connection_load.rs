//! Estimates how much of a thread's socket work each connection causes, without reading a clock.
//!
//! The unit of load is one read or write. A thread's *epoch* advances after a fixed amount of load, and each epoch
//! halves all earlier load, so the estimate follows recent traffic.

/// The transfer size that costs about as much as the system call itself.
const BYTES_PER_LOAD_UNIT: usize = 8 * 1024;
/// A saturated thread completes an epoch in about 0.1 s.
const LOAD_UNITS_PER_EPOCH: u64 = 32 * 1024;

/// The total load of one thread since it started.
#[derive(Default)]
pub struct ThreadLoad(u64);

impl ThreadLoad {
    #[inline]
    fn epoch(&self) -> u32 {
        (self.0 / LOAD_UNITS_PER_EPOCH) as u32
    }
}

/// The recent load of one connection.
#[derive(Default)]
pub struct ConnectionLoad {
    units: u32,
    /// The thread's epoch when `units` was last updated.
    epoch: u32,
}

impl ConnectionLoad {
    /// Records a read or write of `byte_count` bytes.
    #[inline]
    pub fn record_transfer(&mut self, thread_load: &mut ThreadLoad, byte_count: usize) {
        let added_units = 1 + (byte_count / BYTES_PER_LOAD_UNIT) as u32;
        thread_load.0 += u64::from(added_units);
        *self = Self { units: self.get_units(thread_load).saturating_add(added_units), epoch: thread_load.epoch() };
    }

    #[inline]
    pub fn get_units(&self, thread_load: &ThreadLoad) -> u32 {
        self.units.unbounded_shr(thread_load.epoch().wrapping_sub(self.epoch))
    }
}

/// Returns keys of `loads` whose units add up to about `load_share` of the total, or all keys for a share of 1.
///
/// It skips a key whose move would overshoot the share by over half, so a single busy connection stays where it is.
pub fn select_by_load<K>(loads: Vec<(K, u32)>, load_share: f64) -> impl Iterator<Item = K> {
    let mut remaining_units = loads.iter().map(|&(_, units)| f64::from(units)).sum::<f64>() * load_share;
    loads.into_iter().filter_map(move |(key, units)| {
        let is_selected = load_share >= 1.0 || (units > 0 && f64::from(units) <= remaining_units * 1.5);
        remaining_units -= if is_selected { f64::from(units) } else { 0.0 };
        is_selected.then_some(key)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn load_counts_calls_and_bytes_and_decays_with_other_traffic() {
        let (mut thread_load, [mut first_load, mut second_load]): (_, [ConnectionLoad; 2]) = Default::default();
        (0..3).for_each(|_| first_load.record_transfer(&mut thread_load, 10));
        first_load.record_transfer(&mut thread_load, 4 * BYTES_PER_LOAD_UNIT);
        assert_eq!(first_load.get_units(&thread_load), 8);
        (0..2 * LOAD_UNITS_PER_EPOCH).for_each(|_| second_load.record_transfer(&mut thread_load, 10));
        assert_eq!(first_load.get_units(&thread_load), 2);
    }

    #[test]
    fn selection_approximates_the_share_and_skips_idle_and_dominant_connections() {
        let select_indexes = |loads: &[u32], load_share| {
            Vec::from_iter(select_by_load(loads.iter().copied().enumerate().collect(), load_share))
        };
        assert_eq!(select_indexes(&[0, 10, 10, 10, 10], 0.5), [1, 2]);
        assert_eq!(select_indexes(&[100, 5, 0, 5], 0.5), [1, 3]);
        assert!(select_indexes(&[100], 0.5).is_empty());
        assert_eq!(select_indexes(&[100, 0], 1.0), [0, 1]);
    }
}
