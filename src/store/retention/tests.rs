//! Compares the memory that counts towards `maxmemory` with the memory that remains once the holders are dropped.

use std::{mem, thread};

use super::RetentionGuard;
use crate::commands::testing::Harness;
use crate::store::{Entry, Key, allocator};

const ELEMENT_COUNT: usize = 3000;
/// The approximate size of each value.
const VALUE_BYTES: isize = 3_200_000;

/// For each type, the commands that add an element to `key`, and that replace or remove one. `#` is its index, `@` its
/// byte offset, and `$` a 1,000-byte value.
const COMMAND_TEMPLATES: [(&str, &[&str]); 6] = [
    ("HSET key # $", &["HSET key # $x"]),
    ("SADD key #$", &["SREM key #$", "SADD key #x$"]),
    ("ZADD key # #$", &["ZINCRBY key 0.5 #$"]),
    ("RPUSH key $", &["LSET key -# $"]),
    ("XADD key # f $", &["XDEL key #", "XADD key * f $"]),
    ("APPEND key $", &["SETRANGE key @ $"]),
];

struct Fixture {
    server: Harness,
    write_templates: &'static [&'static str],
}

impl Fixture {
    /// Returns a server for each value type, with a huge value in `a`.
    fn iter_all_types() -> impl Iterator<Item = Self> {
        COMMAND_TEMPLATES.into_iter().map(|(create_template, write_templates)| {
            let mut fixture = Self { server: Harness::new(), write_templates };
            fixture.server.engine.keyspace.change_log.is_enabled = false;
            (0..ELEMENT_COUNT).for_each(|index| fixture.run_template(create_template, "a", index));
            fixture
        })
    }

    fn run_template(&mut self, template: &str, key: &str, index: usize) {
        let command = template.replace("key", key).replace('#', &(index + 1).to_string());
        let command = command.replace('@', &(index * 1000).to_string()).replace('$', &"v".repeat(1000));
        let reply = self.server.run_command(&command);
        assert!(!reply.starts_with('-'), "{template}: {reply}");
    }

    /// Rewrites one third of the value in `key`.
    fn rewrite_third(&mut self, key: &str, third_index: usize) {
        for index in ELEMENT_COUNT * third_index / 3..ELEMENT_COUNT * (third_index + 1) / 3 {
            self.write_templates.iter().for_each(|template| self.run_template(template, key, index));
        }
    }

    fn retain_key(&mut self, key: &str) -> (Entry, RetentionGuard) {
        let keyspace = &mut self.server.engine.keyspace;
        let copy = keyspace.peek_entry(0, Key::new(key.as_bytes())).unwrap().clone_shallow();
        let guard = keyspace.retain_entry(&copy);
        (copy, guard)
    }

    fn get_counted_bytes(&mut self) -> isize {
        self.server.engine.keyspace.exempt_released_values();
        allocator::get_thread_net_bytes()
    }

    /// Asserts that dropping `holders` and the lazy-free queue barely changes the counted memory.
    #[track_caller]
    fn assert_exact_exemption(&mut self, holders: impl Send) {
        let initial_bytes = self.get_counted_bytes();
        let holders = (holders, mem::take(&mut self.server.engine.keyspace.lazy_free_queue));
        let drop_holders = || {
            let initial_bytes = allocator::get_thread_net_bytes();
            drop(holders);
            allocator::get_thread_net_bytes() - initial_bytes
        };
        let other_thread_bytes = thread::scope(|scope| scope.spawn(drop_holders).join().unwrap());
        let error_bytes = initial_bytes - (self.get_counted_bytes() + other_thread_bytes);
        assert!(error_bytes.abs() < VALUE_BYTES / 10, "{:?}: {error_bytes} bytes", self.write_templates);
    }
}

#[test]
fn retained_value_is_exempt_only_as_far_as_writes_replaced_it() {
    for mut fixture in Fixture::iter_all_types() {
        let holder = fixture.retain_key("a");
        fixture.assert_exact_exemption(holder);

        let holder = fixture.retain_key("a");
        fixture.rewrite_third("a", 0);
        fixture.server.run_command("RENAME a b");
        fixture.rewrite_third("b", 1);
        fixture.assert_exact_exemption(holder);
    }
}

#[test]
fn pieces_of_several_retained_versions_are_exempt_once() {
    for mut fixture in Fixture::iter_all_types() {
        let first_holders = [fixture.retain_key("a"), fixture.retain_key("a")];
        fixture.rewrite_third("a", 0);
        let second_holder = fixture.retain_key("a");
        fixture.rewrite_third("a", 1);
        fixture.server.run_command("UNLINK a");
        fixture.assert_exact_exemption((first_holders, second_holder));
    }
}

#[test]
fn copy_counts_as_it_diverges_and_keeps_shared_pieces_counted() {
    for mut fixture in Fixture::iter_all_types() {
        let initial_bytes = fixture.get_counted_bytes();
        fixture.server.assert_replies(&[("COPY a b", ":1"), ("COPY a c", ":1"), ("UNLINK c", ":1")]);
        assert!((fixture.get_counted_bytes() - initial_bytes).abs() < 10_000);

        fixture.rewrite_third("b", 0);
        let added_bytes = fixture.get_counted_bytes() - initial_bytes;
        assert!((VALUE_BYTES / 4..VALUE_BYTES / 2).contains(&added_bytes), "{added_bytes} bytes");
        let holder = fixture.retain_key("a");
        fixture.server.run_command("UNLINK a");
        fixture.assert_exact_exemption(holder);
    }
}

#[test]
fn evicting_a_diverged_copy_frees_only_its_own_pieces() {
    for (excess_bytes, expected_key_count) in [(VALUE_BYTES / 5, ":101"), (VALUE_BYTES / 2, ":100")] {
        for mut fixture in Fixture::iter_all_types() {
            fixture.server.run_command("COPY a b");
            fixture.rewrite_third("b", 0);
            (0..100).for_each(|index| fixture.run_template("SET # $ EX 300", "", index));
            fixture.server.assert_replies(&[("EXPIRE a 100", ":1"), ("EXPIRE b 200", ":1")]);
            let limit_bytes = allocator::get_counted_bytes().saturating_add_signed(-excess_bytes);
            // With this many samples, each round selects one victim.
            let settings = "maxmemory-policy volatile-ttl maxmemory-samples 64";
            fixture.server.run_command(&format!("CONFIG SET {settings} maxmemory {limit_bytes}"));
            fixture.server.assert_replies(&[("DBSIZE", expected_key_count)]);
        }
    }
}

#[test]
fn expired_fields_and_removed_ranges_of_a_retained_value_are_exempt() {
    let mut fixtures = Fixture::iter_all_types();
    let mut fixture = fixtures.next().unwrap();
    (0..ELEMENT_COUNT / 2).for_each(|index| fixture.run_template("HPEXPIRE key 10 FIELDS 1 #", "a", index));
    let holder = fixture.retain_key("a");
    fixture.server.advance_clock(20);
    fixture.server.run_active_expiry();
    fixture.server.assert_replies(&[("HLEN a", ":1500")]);
    fixture.assert_exact_exemption(holder);

    let mut fixture = fixtures.nth(1).unwrap();
    for (command, reply) in [("ZREMRANGEBYRANK a 0 999", ":1000"), ("ZREMRANGEBYRANK a 0 -3", ":1998")] {
        let holder = fixture.retain_key("a");
        fixture.server.assert_replies(&[(command, reply)]);
        while fixture.server.engine.keyspace.has_deferred_removals() {
            fixture.server.engine.keyspace.process_deferred_removals();
        }
        fixture.assert_exact_exemption(holder);
    }
}
