//! The data that RDB version 11 cannot represent, and the choice of the version to write.

use super::RdbVersion;

bitflags::bitflags! {
    /// A set of features that require an RDB version above 11, the last one that Redis and Valkey share.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct RdbFeatures: u8 {
        /// A hash field has a TTL.
        const FIELD_TTLS = 1 << 0;
        /// A stream has idempotent producers, or its own settings for them.
        const STREAM_PRODUCERS = 1 << 1;
        /// A stream has pending entries that XNACK has released.
        const RELEASED_ENTRIES = 1 << 2;
        const ARRAY = 1 << 3;
        const COMPRESSED_BITMAP = 1 << 4;
        /// BLESS protects a key from eviction.
        const BLESSED_KEY = 1 << 5;
        /// A set member has a TTL.
        const MEMBER_TTLS = 1 << 6;
        const PATH_HASH = 1 << 7;
    }
}

/// The versions that ternkv writes, each with the features that it adds to the previous one.
type VersionHistory = [(RdbVersion, RdbFeatures)];

const REDIS_VERSIONS: &VersionHistory = &[
    (RdbVersion::PORTABLE, RdbFeatures::empty()),
    (RdbVersion(12), RdbFeatures::FIELD_TTLS),
    (RdbVersion(13), RdbFeatures::STREAM_PRODUCERS),
    (RdbVersion(14), RdbFeatures::RELEASED_ENTRIES.union(RdbFeatures::ARRAY)),
    (RdbVersion(16), RdbFeatures::COMPRESSED_BITMAP.union(RdbFeatures::BLESSED_KEY)),
    (RdbVersion(17), RdbFeatures::MEMBER_TTLS),
];

const VALKEY_VERSIONS: &VersionHistory = &[
    (RdbVersion::PORTABLE, RdbFeatures::empty()),
    (RdbVersion(80), RdbFeatures::FIELD_TTLS),
    (RdbVersion(81), RdbFeatures::PATH_HASH),
];

impl RdbFeatures {
    /// The features that every version can store without loss, in a form that only ternkv interprets.
    const EMULATED: Self = Self::RELEASED_ENTRIES;

    fn find_oldest_version(self, history: &VersionHistory) -> Option<RdbVersion> {
        let mut missing_features = self;
        history.iter().find_map(|&(version, added_features)| {
            missing_features -= added_features;
            missing_features.is_empty().then_some(version)
        })
    }

    /// Returns the oldest version that can store these features. It is one of Redis's if possible, or one of Valkey's
    /// if possible and `prefers_valkey` is true.
    pub fn select_version(self, prefers_valkey: bool) -> RdbVersion {
        let redis_version = self.find_oldest_version(REDIS_VERSIONS);
        let valkey_version = (self - Self::EMULATED).find_oldest_version(VALKEY_VERSIONS);
        if prefers_valkey { valkey_version.or(redis_version) } else { redis_version.or(valkey_version) }
            .unwrap_or(RdbVersion::COMBINED)
    }
}

impl RdbVersion {
    /// Returns the features for which this version has an encoding.
    pub fn get_features(self) -> RdbFeatures {
        if self == Self::COMBINED {
            return RdbFeatures::all();
        }
        let history = if self.is_valkey() { VALKEY_VERSIONS } else { REDIS_VERSIONS };
        history.iter().filter(|(version, _)| *version <= self).map(|&(_, features)| features).collect()
    }

    /// Returns the features that this version can store without loss.
    pub fn get_storable_features(self) -> RdbFeatures {
        self.get_features() | RdbFeatures::EMULATED
    }
}

/// The number of keys that use each of the [`RdbFeatures`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RdbFeatureCounts([usize; u8::BITS as usize]);

impl RdbFeatureCounts {
    /// Records that the features of one key have changed.
    #[inline]
    pub fn update(&mut self, old_features: RdbFeatures, new_features: RdbFeatures) {
        #[cold]
        fn update_counts(counts: &mut [usize], old_bits: u8, new_bits: u8) {
            for (bit, count) in counts.iter_mut().enumerate() {
                *count = *count + usize::from(new_bits >> bit & 1) - usize::from(old_bits >> bit & 1);
            }
        }
        if old_features != new_features {
            update_counts(&mut self.0, old_features.bits(), new_features.bits());
        }
    }

    /// Returns the sum of the counts of `features`.
    pub fn count_keys(&self, features: RdbFeatures) -> usize {
        features.iter().map(|feature| self.0[feature.bits().ilog2() as usize]).sum()
    }

    /// Returns the features that at least one key uses.
    pub fn get_used_features(&self) -> RdbFeatures {
        RdbFeatures::all().iter().filter(|&feature| self.count_keys(feature) > 0).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selected_version_is_the_oldest_that_stores_the_features() {
        use RdbFeatures as F;
        for (features, expected) in [
            (F::empty(), ["REDIS0011", "REDIS0011"]),
            (F::FIELD_TTLS, ["REDIS0012", "VALKEY080"]),
            (F::STREAM_PRODUCERS | F::FIELD_TTLS, ["REDIS0013", "REDIS0013"]),
            (F::RELEASED_ENTRIES, ["REDIS0014", "REDIS0011"]),
            (F::ARRAY, ["REDIS0014", "REDIS0014"]),
            (F::COMPRESSED_BITMAP | F::BLESSED_KEY, ["REDIS0016", "REDIS0016"]),
            (F::MEMBER_TTLS, ["REDIS0017", "REDIS0017"]),
            (F::PATH_HASH | F::FIELD_TTLS | F::RELEASED_ENTRIES, ["VALKEY081", "VALKEY081"]),
            (F::PATH_HASH | F::ARRAY, ["TERNKV017", "TERNKV017"]),
        ] {
            assert_eq!([false, true].map(|it| features.select_version(it).to_string()), expected, "{features:?}");
        }
    }

    #[test]
    fn selected_version_stores_any_features_and_has_a_valid_header() {
        for (bits, prefers_valkey) in (0..=u8::MAX).flat_map(|bits| [(bits, false), (bits, true)]) {
            let features = RdbFeatures::from_bits_retain(bits);
            let version = features.select_version(prefers_valkey);
            assert!(version.is_supported() && version.get_storable_features().contains(features), "{features:?}");
            assert_eq!(RdbVersion::from_header(version.to_string().as_bytes().try_into().unwrap()), Some(version));
        }
    }
}
