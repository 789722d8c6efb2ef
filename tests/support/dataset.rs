//! A server's whole dataset, read with ordinary commands, so that ternkv, Redis and Valkey can be compared by value.
//!
//! Between two servers of the same implementation, DEBUG DIGEST is faster.

use std::collections::BTreeMap;

use super::{Client, Server, Value};

/// The function libraries, and each key's type, expiry time, value and blessing, under names such as `db0 'key'`.
#[derive(PartialEq)]
pub struct Dataset(BTreeMap<String, Vec<Value>>);

impl Dataset {
    /// Reads the dataset of `server`, which must not receive writes meanwhile.
    pub fn from_server(server: &Server) -> Self {
        let (mut client, mut dataset) = (server.connect(), BTreeMap::new());
        for library in client.call("FUNCTION LIST WITHCODE").as_items() {
            dataset.insert(
                format!("library {}", library.get_field("library_name")),
                vec![library.get_field("library_code")],
            );
        }
        let keyspace_info = client.call("INFO keyspace").to_text();
        // Not every reference server has BLESS.
        let stats_info = client.call("INFO stats").to_text();
        let has_blessed_keys = stats_info.contains("blessed_keys:") && !stats_info.contains("blessed_keys:0");
        for (db, _) in keyspace_info.lines().filter_map(|line| line.strip_prefix("db")?.split_once(':')) {
            client.call_ok(&format!("SELECT {db}"));
            for key in client.call("KEYS *").as_items() {
                let mut parts = read_key(&mut client, key.as_bytes());
                if has_blessed_keys {
                    parts.extend_from_slice(client.call_args(&[b"BLESS", &b"GET"[..], key.as_bytes()]).as_items());
                }
                dataset.insert(format!("db{db} {key}"), parts);
            }
        }
        Self(dataset)
    }

    /// Panics with the first key that differs from `expected`. `context` prefixes the message.
    #[track_caller]
    pub fn assert_equals(&self, expected: &Self, context: &str) {
        if let Some(name) = self.0.keys().chain(expected.0.keys()).find(|&key| self.0.get(key) != expected.0.get(key)) {
            let [actual, expected] = [self, expected].map(|dataset| format!("{:?}", dataset.0.get(name)));
            panic!("{context}: {name} is\n{actual:.2000}\ninstead of\n{expected:.2000}");
        }
    }
}

fn read_key(client: &mut Client, key: &[u8]) -> Vec<Value> {
    let mut run_query = |command: &str, extra_args: &[&[u8]]| {
        let args = command.split(' ').map(|arg| if arg == "key" { key } else { arg.as_bytes() });
        client.call_args(&Vec::from_iter(args.chain(extra_args.iter().copied())))
    };
    let mut parts = vec![run_query("TYPE key", &[]), run_query("PEXPIRETIME key", &[])];
    match parts[0].as_bytes() {
        b"string" => parts.push(run_query("GET key", &[])),
        b"list" => parts.push(run_query("LRANGE key 0 -1", &[])),
        b"set" => parts.push(run_query("SMEMBERS key", &[]).into_sorted()),
        b"zset" => {
            // Whether a zero keeps its sign depends on the server and on the encoding.
            let reply = run_query("ZRANGE key 0 -1 WITHSCORES", &[]);
            let pairs = reply.as_items().chunks(2);
            let drop_zero_sign =
                |score: &Value| if *score == "'-0'" { Value::Bulk(b"0".into()) } else { score.clone() };
            parts.push(Value::Array(pairs.flat_map(|pair| [pair[0].clone(), drop_zero_sign(&pair[1])]).collect()));
        }
        b"hash" => {
            let fields = BTreeMap::from_iter(run_query("HGETALL key", &[]).to_pairs());
            let field_names = Vec::from_iter(fields.keys().map(Value::as_bytes));
            parts.push(run_query(&format!("HPEXPIRETIME key FIELDS {}", field_names.len()), &field_names));
            parts.push(Value::Map(Vec::from_iter(fields)));
        }
        // A bitmap can have millions of set bits, so only some of them are listed.
        b"bitmap" => {
            parts.push(run_query("BITCOUNT key", &[]));
            for options in ["0 -1 LIMIT 200", "0 -1 ZEROS LIMIT 200", "-32 -1", "-1 -1 ZEROS"] {
                parts.push(run_query(&format!("BITRANGEINTARRAY key {options}"), &[]));
            }
        }
        b"pathhash" => {
            for path in run_query("PHPATHSCAN key 0 COUNT 1000000", &[]).as_items()[1].as_items() {
                let fields = BTreeMap::from_iter(run_query("PHGETALL key", &[path.as_bytes()]).to_pairs());
                parts.extend([path.clone(), Value::Map(Vec::from_iter(fields))]);
            }
        }
        b"array" => parts.extend(["ARSCAN key 0 18446744073709551614", "ARNEXT key"].map(|it| run_query(it, &[]))),
        b"stream" => parts.extend(normalize_stream_info(&run_query("XINFO STREAM key FULL COUNT 0", &[]))),
        _ => panic!("{} has the type {}", key.escape_ascii(), parts[0]),
    }
    parts
}

/// Omits the stream's storage details and timestamps, which differ between servers.
fn normalize_stream_info(stream: &Value) -> Vec<Value> {
    let counter_names = ["last-generated-id", "max-deleted-entry-id", "entries-added"];
    let mut parts = Vec::from(counter_names.map(|name| stream.get_field(name)));
    for group in stream.get_field("groups").as_items() {
        parts.extend(["name", "last-delivered-id", "entries-read"].map(|name| group.get_field(name)));
        parts.extend(group.get_field("consumers").as_items().iter().map(|consumer| consumer.get_field("name")));
        for pending_entry in group.get_field("pending").as_items() {
            let [id, consumer, _time, delivery_count] = pending_entry.as_items() else {
                panic!("a pending entry is {pending_entry}")
            };
            parts.extend([id, consumer, delivery_count].map(Value::clone));
        }
    }
    parts.push(stream.get_field("entries"));
    parts
}
