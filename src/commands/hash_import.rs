//! HIMPORT: writes hashes whose field names the client has sent once, as a fieldset. The results are ordinary hashes.

use super::family::CommandFamily;
use super::keys::propagate_restore;
use crate::engine::{Args, Command, Context, Error, Fieldset, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::hash::{HashLimits, HashType, HashWriter};
use crate::store::{ValueType, fields};

pub const FAMILIES: &[CommandFamily] = &[CommandFamily::new("hash", COMMANDS)];

const COMMANDS: &[Command] = &[
    Command::container("himport", "Writes many hashes that have the same field names.").acl("hash"),
    Command::new("himport|prepare", -4, execute_prepare)
        .flags("denyoom")
        .acl("hash")
        .tips("request_policy:all_shards")
        .doc("fieldset-name field [field ...]", "Defines a list of field names for this connection."),
    Command::new("himport|set", -5, execute_set)
        .flags("write denyoom")
        .acl("hash")
        .keys(&[KeySpec::at_index(2, "OW update")])
        .doc("key fieldset-name value [value ...]", "Creates or replaces a hash, with one value for each field name."),
    Command::new("himport|discard", 3, execute_discard)
        .acl("hash")
        .tips("request_policy:all_shards")
        .doc("fieldset-name", "Removes a fieldset of this connection."),
    Command::new("himport|discardall", 2, execute_discardall)
        .acl("hash")
        .tips("request_policy:all_shards")
        .doc("", "Removes all fieldsets of this connection, and returns their number."),
];

const FIRST_VALUE_INDEX: usize = 4;

fn execute_prepare(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let fieldset = Fieldset::new(args.get_keys(3..args.len()));
    let fieldset = fieldset.ok_or(Error::new("ERR duplicate field name in fieldset"))?;
    cx.fieldsets_mut().get_or_insert_default().insert(&args[2], fieldset);
    reply.write_ok();
    Ok(())
}

fn execute_set(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let fieldset = cx.fieldsets_mut().as_ref().and_then(|fieldsets| fieldsets.get(&args[3]));
    let (key, limits) = (args.get_key(2), HashLimits::from_config(cx.config()));
    let is_propagation_enabled = cx.is_propagation_enabled();
    let mut key_writer = cx.lookup_write(key);
    key_writer.get(ValueType::Hash)?;
    let fieldset = fieldset.ok_or(Error::new("ERR no such fieldset"))?;
    if fieldset.iter().len() != args.len() - FIRST_VALUE_INDEX {
        return Err(Error::new("ERR value count does not match fieldset field count"));
    }
    let names_and_values = fieldset.iter().map(|(name, value_index)| (name, &args[FIRST_VALUE_INDEX + value_index]));
    let entry = fields::create_entry::<HashType>(key.bytes, names_and_values, limits);
    let propagated_entry = is_propagation_enabled.then(|| entry.clone_shallow());
    key_writer.set_entry(entry);
    let names = fieldset.iter().map(|(name, _)| name);
    HashWriter::new(key_writer, limits)?.signal_fields_modified(ValueType::Hash.create_event("hset"), names);
    // The consumers of the change log do not have the fieldset.
    if let Some(entry) = propagated_entry {
        propagate_restore(cx, &entry, [&b"REPLACE"[..]].into_iter());
    }
    reply.write_ok();
    Ok(())
}

fn execute_discard(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    reply.write_integer(cx.fieldsets_mut().as_mut().is_some_and(|fieldsets| fieldsets.remove(&args[2])).into());
    Ok(())
}

fn execute_discardall(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    reply.write_count(cx.fieldsets_mut().take().map_or(0, |fieldsets| fieldsets.len()));
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::commands::testing::Harness;

    const NO_FIELDSET_ERROR: &str = "-ERR no such fieldset";

    #[test]
    fn set_replaces_the_hash_and_its_ttl_after_validating_its_arguments() {
        let mut server = Harness::new();
        server.assert_replies(&[
            ("HSET h old 1", ":1"),
            ("EXPIRE h 100", ":1"),
            ("SET text v", "+OK"),
            ("HIMPORT PREPARE user a b a", "-ERR duplicate field name in fieldset"),
            ("HIMPORT SET h user 1 2 3", NO_FIELDSET_ERROR),
            ("HIMPORT SET text user 1", "-WRONGTYPE Operation against a key holding the wrong kind of value"),
            ("HIMPORT PREPARE user name id age", "+OK"),
            ("HIMPORT SET h user 1 2", "-ERR value count does not match fieldset field count"),
            ("HGETALL h", "[old, 1]"),
            ("HIMPORT SET h user ada 7 36", "+OK"),
            ("HGETALL h", "[id, 7, age, 36, name, ada]"),
            ("TTL h", ":-1"),
            (&format!("HIMPORT SET large user {} 8 9", "x".repeat(100)), "+OK"),
            ("OBJECT ENCODING large", "hashtable"),
            ("HMGET large id age", "[8, 9]"),
        ]);
        let mut replica = Harness::new();
        replica.replicate_from(&mut server);
        assert_eq!(replica.run_command("DEBUG DIGEST"), server.run_command("DEBUG DIGEST"));
        server.run_command("HIMPORT SET h user bob 8 40");
        let [command] = &server.take_propagated()[..] else { panic!("expected one propagated command") };
        assert!(command.starts_with("RESTORE h 0 \x04") && command.ends_with(" REPLACE"), "{command:?}");
    }

    #[test]
    fn fieldsets_belong_to_one_connection_or_script_call() {
        let mut server = Harness::new();
        let other_client = server.connect_client();
        let import_script =
            "redis.call('himport', 'prepare', 'inner', 'f') redis.call('himport', 'set', 'h', 'inner', 1)";
        server.assert_replies(&[
            ("HIMPORT PREPARE outer f", "+OK"),
            (&format!("EVAL \"{import_script}\" 0"), "nil"),
            ("EVAL \"return redis.call('himport', 'discardall')\" 0", ":0"),
            ("HIMPORT SET h inner 2", NO_FIELDSET_ERROR),
            ("HGET h f", "1"),
            ("HIMPORT SET h outer 3", "+OK"),
        ]);
        assert_eq!(server.run_command_as(other_client, "HIMPORT SET h outer 4"), NO_FIELDSET_ERROR);
        server.assert_replies(&[("RESET", "+RESET"), ("HIMPORT SET h outer 5", NO_FIELDSET_ERROR)]);
    }

    #[test]
    fn fieldsets_count_towards_maxmemory_clients_until_they_are_discarded() {
        let mut server = Harness::with_settings(&[("maxmemory-clients", "200kb")]);
        let prepare = |name: &str| format!("HIMPORT PREPARE {name} {}", "x".repeat(30_000));
        for _ in 0..3 {
            for name in ["a", "a", "b", "c", "d", "e"] {
                server.assert_replies(&[(&prepare(name), "+OK")]);
            }
            server.assert_replies(&[
                ("HIMPORT DISCARD a", ":1"),
                ("HIMPORT DISCARD a", ":0"),
                (&prepare("f"), "+OK"),
                ("HIMPORT DISCARDALL", ":5"),
            ]);
        }
        (0..7).for_each(|index| _ = server.run_command(&prepare(&index.to_string())));
        assert!(server.is_closed(0));
    }
}
