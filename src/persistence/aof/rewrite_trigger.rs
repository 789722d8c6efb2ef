//! Decides when the AOF has grown enough for an automatic rewrite.
//!
//! With a small dataset and a high write rate, the growth threshold alone would start rewrites continuously. A rewrite
//! is therefore postponed while rewrites would exceed their duty cycle, within `MAX_POSTPONED_BYTES` and
//! `FREE_SPACE_FACTOR`.

use std::time::Duration;

use crate::config::Config;

/// How far a postponement lets the AOF exceed its threshold. This bounds the extra disk use and loading time.
const MAX_POSTPONED_BYTES: u64 = 1 << 30;
/// A postponement requires this multiple of the largest possible AOF size as free space.
const FREE_SPACE_FACTOR: u64 = 2;

/// The state that the decision depends on.
#[derive(Clone, Copy)]
pub struct AofGrowth {
    pub total_bytes: u64,
    /// The total size after the last rewrite or load.
    pub base_bytes: u64,
    pub free_disk_bytes: u64,
    /// Zero if there was no rewrite.
    pub last_rewrite_duration: Duration,
    pub time_since_last_rewrite: Duration,
}

impl AofGrowth {
    pub fn requires_rewrite(&self, config: &Config) -> bool {
        let growth_bytes =
            (u128::from(self.base_bytes.max(1)) * u128::from(config.auto_aof_rewrite_percentage)).div_ceil(100);
        let threshold_bytes = u64::try_from(u128::from(self.base_bytes) + growth_bytes)
            .unwrap_or(u64::MAX)
            .max(config.auto_aof_rewrite_min_size.saturating_add(1));
        let max_bytes = threshold_bytes.saturating_add(MAX_POSTPONED_BYTES);
        let cycle_duration = self.last_rewrite_duration + self.time_since_last_rewrite;
        let is_postponed = self.last_rewrite_duration * 100 > cycle_duration * config.auto_aof_rewrite_duty_cycle
            && self.total_bytes < max_bytes
            && self.free_disk_bytes / FREE_SPACE_FACTOR >= max_bytes;
        config.auto_aof_rewrite_percentage > 0 && self.total_bytes >= threshold_bytes && !is_postponed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DOUBLED_AOF: AofGrowth = AofGrowth {
        total_bytes: 200 << 20,
        base_bytes: 100 << 20,
        free_disk_bytes: 100 << 30,
        last_rewrite_duration: Duration::from_secs(1),
        time_since_last_rewrite: Duration::from_secs(19),
    };

    #[test]
    fn rewrite_requires_the_growth_percentage_and_the_minimum_size() {
        let mut config = Config::default();
        assert!(DOUBLED_AOF.requires_rewrite(&config));
        assert!(!AofGrowth { total_bytes: (200 << 20) - 1, ..DOUBLED_AOF }.requires_rewrite(&config));
        assert!(!AofGrowth { total_bytes: 64 << 20, base_bytes: 0, ..DOUBLED_AOF }.requires_rewrite(&config));
        config.auto_aof_rewrite_percentage = 0;
        assert!(!DOUBLED_AOF.requires_rewrite(&config));
    }

    #[test]
    fn duty_cycle_postpones_a_rewrite_only_within_the_size_and_free_space_limits() {
        let mut config = Config::default();
        let recently_rewritten_aof = AofGrowth { time_since_last_rewrite: Duration::from_secs(18), ..DOUBLED_AOF };
        assert!(!recently_rewritten_aof.requires_rewrite(&config));
        assert!(AofGrowth { total_bytes: 1224 << 20, ..recently_rewritten_aof }.requires_rewrite(&config));
        assert!(AofGrowth { free_disk_bytes: 2 << 30, ..recently_rewritten_aof }.requires_rewrite(&config));
        config.auto_aof_rewrite_duty_cycle = 100;
        assert!(AofGrowth { time_since_last_rewrite: Duration::ZERO, ..DOUBLED_AOF }.requires_rewrite(&config));
    }
}
