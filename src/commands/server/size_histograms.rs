//! The Keysizes and Streams sections of INFO.

use crate::engine::InfoBuilder;
use crate::store::{Histogram, Keyspace};

/// Formats a power of two, or zero, with a binary suffix such as `K`.
fn format_lower_bound(lower_bound: u64) -> String {
    let power = lower_bound.checked_ilog(1024).unwrap_or(0);
    format!("{}{}", lower_bound >> (10 * power), ["", "K", "M", "G", "T", "P", "E"][power as usize])
}

/// Writes the field `name` of database `db`, unless `histogram` is empty.
fn write_histogram(db: usize, name: &str, histogram: &Histogram, info: &mut InfoBuilder) {
    let format_bin = |(lower_bound, count)| format!("{}={count}", format_lower_bound(lower_bound));
    let bins = Vec::from_iter(histogram.iter_bins().map(format_bin));
    if !bins.is_empty() {
        info.write_field(format_args!("db{db}_{name}"), bins.join(","));
    }
}

pub(super) fn write_info_keysizes(keyspace: &Keyspace, info: &mut InfoBuilder) {
    for (db, database) in keyspace.databases().iter().enumerate().filter(|(_, it)| !it.table().is_empty()) {
        for (value_type, histogram) in database.size_histograms().iter_by_type() {
            value_type.descriptor().size_histogram_name.inspect(|name| write_histogram(db, name, histogram, info));
        }
    }
}

pub(super) fn write_info_streams(keyspace: &Keyspace, info: &mut InfoBuilder) {
    for (db, database) in keyspace.databases().iter().enumerate() {
        if let Some(groups) = database.size_histograms().groups() {
            write_histogram(db, "stream_distrib_streams_cgroups", &groups.groups_per_stream, info);
            write_histogram(db, "stream_distrib_cgroups_pel", &groups.pending_entries_per_group, info);
            write_histogram(db, "stream_distrib_cgroups_consumers", &groups.consumers_per_group, info);
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::commands::testing::Harness;

    /// Runs each command, and compares the fields of INFO `section` with the expected ones, which omit `distrib_`.
    fn assert_histograms(server: &mut Harness, section: &str, steps: &[(&str, &str)]) {
        for (line, expected) in steps {
            assert!(!server.run_command(line).starts_with('-'), "{line}");
            let info = server.run_command(&format!("INFO {section}")).replace("stream_distrib_", "");
            let fields = Vec::from_iter(info.lines().skip(1)).join(" ").replace("distrib_", "");
            assert_eq!(fields, *expected, "after {line}");
        }
    }

    #[test]
    fn value_lengths_follow_every_kind_of_write() {
        let steps = [
            (r#"SET a """#, "db0_strings_sizes:0=1"),
            ("SET a 999", "db0_strings_sizes:2=1"),
            ("INCR a", "db0_strings_sizes:4=1"),
            ("SETRANGE a 1048575 x", "db0_strings_sizes:1M=1"),
            ("RPUSH list a b c d", "db0_strings_sizes:1M=1 db0_lists_items:4=1"),
            ("SORT list ALPHA LIMIT 0 2 STORE a", "db0_lists_items:2=1,4=1"),
            ("LPOP list", "db0_lists_items:2=2"),
            ("LTRIM a 1 0", "db0_lists_items:2=1"),
            ("MOVE list 1", "db1_lists_items:2=1"),
            ("SWAPDB 0 1", "db0_lists_items:2=1"),
            ("SET list x", "db0_strings_sizes:1=1"),
            ("SADD set 1 2", "db0_strings_sizes:1=1 db0_sets_items:2=1"),
            ("ZUNIONSTORE set 1 set", "db0_strings_sizes:1=1 db0_zsets_items:2=1"),
            ("FLUSHDB", ""),
            ("XGROUP CREATE stream g 0 MKSTREAM", "db0_streams_items:0=1"),
            ("XADD stream * f v", "db0_streams_items:1=1"),
            ("DEL stream", ""),
        ];
        for threshold in ["0", "10000"] {
            let mut server = Harness::with_settings(&[("deferred-command-threshold", threshold)]);
            assert_histograms(&mut server, "keysizes", &steps);
        }
    }

    #[test]
    fn expired_keys_and_members_leave_their_bins_and_are_counted() {
        let mut server = Harness::new();
        for line in ["SET a 1 PX 1", "SET b 1 PX 1", "HSET hash a 1 b 2 c 3 d 4", "HPEXPIRE hash 1 FIELDS 3 a b c"] {
            server.run_command(line);
        }
        server.advance_clock(5);
        let steps = [
            ("GET a", "db0_strings_sizes:1=1 db0_hashes_items:4=1"),
            ("HGET hash a", "db0_strings_sizes:1=1 db0_hashes_items:2=1"),
        ];
        assert_histograms(&mut server, "keysizes", &steps);
        server.run_active_expiry();
        assert_histograms(&mut server, "keysizes", &[("PING", "db0_hashes_items:1=1")]);
        let info = server.run_command("INFO stats");
        assert!(info.contains("expired_subkeys:3\r\nexpired_subkeys_active:2\r"), "{info}");
        assert!(info.contains("expired_keys:2\r\nexpired_keys_active:1\r"), "{info}");
    }

    #[test]
    fn consumer_groups_are_counted_exactly_while_enabled() {
        let format_fields = |groups, pending, consumers| {
            format!("db0_streams_cgroups:{groups} db0_cgroups_pel:{pending} db0_cgroups_consumers:{consumers}")
        };
        assert_histograms(
            &mut Harness::new(),
            "streams",
            &[
                ("XGROUP CREATE s g 0 MKSTREAM", ""),
                ("XADD s 1 f v", ""),
                ("CONFIG SET stream-stats yes", &format_fields("1=1", "0=1", "0=1")),
                ("XADD s 2 f v", &format_fields("1=1", "0=1", "0=1")),
                ("XGROUP CREATE s h 0", &format_fields("2=1", "0=2", "0=2")),
                ("XREADGROUP GROUP g c STREAMS s >", &format_fields("2=1", "0=1,2=1", "0=1,1=1")),
                ("XCLAIM s h c 0 1 FORCE", &format_fields("2=1", "1=1,2=1", "1=2")),
                ("XDELEX s DELREF IDS 1 1", &format_fields("2=1", "0=1,1=1", "1=2")),
                ("XGROUP DESTROY s h", &format_fields("1=1", "1=1", "1=1")),
                ("COPY s t", &format_fields("1=2", "1=2", "1=2")),
                ("SET t x", &format_fields("1=1", "1=1", "1=1")),
                ("FLUSHALL", ""),
                ("XADD s 1 f v", "db0_streams_cgroups:0=1"),
                ("CONFIG SET stream-stats no", ""),
            ],
        );
    }
}
