//! DEBUG DIGEST and DEBUG DIGEST-VALUE, which hash the data to compare it between servers or over time.
//!
//! A digest is independent of encodings and hash table order. As in Redis, only the presence of a TTL is hashed, not
//! its value, and an empty dataset has an all-zero digest. Other digests differ from Redis's.

use crate::engine::{Args, Context, Result, ScanScope};
use crate::protocol::Reply;
use crate::rdb::digest::{DigestBuilder, Fingerprint, combine_fingerprints, combine_unordered};

pub fn execute_debug_digest(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    cx.defer_read_to(execute_debug_digest)?;
    let dbs = if cx.config().cluster_enabled { 0..1 } else { 0..cx.config().databases };
    let scope = ScanScope { dbs, pattern: b"*".into(), includes_values: true, cursor_and_count: None };
    let (_, keys) = cx.scan_keyspace(scope, |db, entry, expiry_cutoff| {
        entry.append_to_digest(DigestBuilder::default().append(db).append(entry.key()), expiry_cutoff).finish()
    })?;
    reply.write_status(encode_hex(combine_fingerprints(keys.into_iter().map(|(_, fingerprint)| fingerprint))));
    Ok(())
}

pub fn execute_debug_digest_value(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    cx.defer_read_to(execute_debug_digest_value)?;
    cx.fetch_keys(args.get_keys(2..args.len()))?;
    let keyspace = &cx.engine.keyspace;
    reply.write_array_len(args.len() - 2);
    for key in args.get_keys(2..args.len()) {
        let value_digest = keyspace.peek_entry(cx.db, key).map(|entry| {
            entry.to_serializable(cx.db).append_to_digest(DigestBuilder::default(), keyspace.get_expiry_cutoff())
        });
        reply.write_status(encode_hex(combine_unordered(value_digest)));
    }
    Ok(())
}

fn encode_hex(fingerprint: Fingerprint) -> String {
    base16ct::lower::encode_string(&fingerprint)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use crate::commands::testing::Harness;

    fn get_digest_after(settings: &[(&str, &str)], commands: &str) -> String {
        let mut server = Harness::with_settings(settings);
        commands.split("; ").for_each(|command| assert!(!server.run_command(command).starts_with('-'), "{command}"));
        server.run_command("DEBUG DIGEST")
    }

    #[test]
    fn digest_is_independent_of_order_and_encoding() {
        let encoding_limits = ["hash-max-listpack-entries", "set-max-intset-entries", "zset-max-listpack-entries"];
        assert_eq!(
            get_digest_after(&[], "HSET h a 1 b 2; SADD s 1 2 3; ZADD z 1 a 2 b"),
            get_digest_after(&encoding_limits.map(|name| (name, "0")), "ZADD z 2 b 1 a; SADD s 3 1 2; HSET h b 2 a 1"),
        );
    }

    #[test]
    fn different_datasets_have_different_digests() {
        let command_sequences = "PING|SET k a|SET j a|SET k a EX 9|SELECT 1; SET k a|SADD k a|RPUSH k a b|RPUSH k b a|\
            RPUSH k ab|HSET k a b|HSET k b a|HSETEX k EX 9 FIELDS 1 a b|ZADD k 1 a|ZADD k 2 a|XADD k 1 a b|\
            XADD k 2 a b|XADD k 1 a b; XGROUP CREATE k g 0";
        let digests: BTreeSet<_> =
            command_sequences.split('|').map(|commands| get_digest_after(&[], commands)).collect();
        assert_eq!(digests.len(), command_sequences.split('|').count());
    }

    #[test]
    fn value_digest_ignores_key_name_and_is_zero_for_missing_data() {
        let (mut server, zero_digest) = (Harness::new(), format!("+{:040}", 0));
        server.assert_replies(&[("DEBUG DIGEST", &zero_digest), ("DEBUG DIGEST-VALUE a", &format!("[{zero_digest}]"))]);
        server.run_command("MSET a 1 b 1 c 2");
        let [digest_a, digest_b, digest_c] =
            ["a", "b", "c"].map(|key| server.run_command(&format!("DEBUG DIGEST-VALUE {key}")));
        assert!(digest_a == digest_b && digest_b != digest_c);
    }
}
