//! Generates the commands of the simulation from templates.
//!
//! In a template, `;` separates commands, `{a|b}` is one of the alternatives, `{1..9}` is a number in that range, and
//! `{name}` is a placeholder of [`Workload::expand_placeholder`]. There are few keys, so that commands often share one.

use fastrand::Rng;

use super::history::{Access, Request};

/// The number of `w:*` strings and of `o:*` hashes, which SORT's patterns read.
const WEIGHT_COUNT: usize = 12;

const READS: &[&str] = &[
    "{SMEMBERS|SCARD} s{0..1}",
    "{SUNION|SINTER|SDIFF} s0 s1",
    "SINTERCARD 2 s0 s1",
    "{ZRANGE|ZREVRANGE} z{0..1} 0 -1 WITHSCORES",
    "{ZUNION|ZINTER|ZDIFF} 2 z0 {z1|s0} WITHSCORES",
    "GEOSEARCH z{0..1} FROMLONLAT -180 -85 BYRADIUS 100 km ASC",
    "{HGETALL|HKEYS|HVALS} h{0..1}",
    "LRANGE l{0..1} {0..3} -1",
    "LPOS l{0..1} {element} COUNT 0",
    "LRANGE wide 0 -1",
    "XRANGE x - +",
    "XREAD STREAMS x 0",
    "{BITCOUNT|STRLEN} b{0..1}",
    "BITPOS b{0..1} 1",
    "GETRANGE b{0..1} {offset} {offset}",
    "LCS w:{weight} w:{weight}",
    "DUMP b{0..1}",
    "KEYS {*|w:*|?[01]}",
    "KEYS *",
    "{SORT|SORT_RO} {s|l|z}{0..1} {ASC|DESC|ALPHA} LIMIT 0 {count}",
    "{SORT|SORT_RO} {s|l|z}{0..1} BY {w:*|o:*->f} GET {w:*|o:*->f}",
    "SORT_RO index BY {w:*|o:*->f} GET {w:*|o:*->f}",
    "MGET w:{weight} w:{weight}",
    "EXISTS s0 s1 z0 z1 l0 l1",
    "DEBUG {DIGEST|DIGEST-VALUE h0 l0 s0}",
];

/// Writes that can be deferred.
const LARGE_WRITES: &[&str] = &[
    "{SUNIONSTORE|SINTERSTORE|SDIFFSTORE} s{0..2} s0 s1",
    "{ZUNIONSTORE|ZINTERSTORE} z{0..2} 2 z0 {z1|s0} AGGREGATE {MIN|MAX}",
    "ZDIFFSTORE z{1..2} 2 z0 s{0..1}",
    "ZRANGESTORE z{0..2} z{0..1} {0..3} -1",
    "{ZPOPMIN|ZPOPMAX} z{0..1} {count}",
    "ZREMRANGEBYRANK z{0..1} 2 {count}",
    "GEOSEARCHSTORE z{1..2} z0 FROMLONLAT -180 -85 BYRADIUS 100 km",
    "SORT {s|l|z}{0..1} {ASC|DESC} STORE l{0..2}",
    "SORT {s0|l0|index} BY {w:*|o:*->f} GET {#|w:*|o:*->f} STORE l{1..2}",
    "SORT index BY {w:*|o:*->f} GET {w:*|o:*->f} STORE l2",
    "{LPOP|RPOP} l{0..1} {count}",
    "LREM l{0..1} 0 {element}",
    "LINSERT l{0..1} BEFORE {element} {element}",
    "LTRIM l{0..1} {count} -1",
    "XTRIM x MAXLEN {count}",
    "XREADGROUP GROUP g c{0..1} COUNT {count} STREAMS x >",
    "BITOP {AND|OR|XOR} b{0..2} b0 b1",
];

const SMALL_WRITES: &[&str] = &[
    "{SADD|SREM} s{0..2} {element} {element}",
    "SMOVE s0 s1 {element}",
    "ZADD z{0..2} {0..99} {element}",
    "ZREM z{0..1} {element}",
    "{LPUSH|RPUSH} l{0..2} {element}",
    "LSET {l0|l1|wide} {0..9} {element}",
    "LMOVE l{0..2} l{0..2} LEFT RIGHT",
    // The field `p` never expires, because a hash with only expired fields exists until they are deleted.
    "HSET h{0..1} p 1 {element} {0..99}",
    "HPEXPIRE h{0..1} {ttl} FIELDS 2 {element} {element}",
    "HSET o:{weight} p 1 f {0..99}",
    "HPEXPIRE o:{weight} {ttl} FIELDS 1 f",
    "XADD x 1-* f {element}",
    "XDEL x 1-{element}",
    "SETRANGE b{0..1} {offset} {element}",
    "APPEND b{0..1} {element}",
    "SET w:{weight} {0..99} {KEEPTTL|PX 5|PX 20}",
    "{INCR|DEL} w:{weight}",
    "RENAME w:{weight} w:{weight}",
    "PEXPIRE {s|z|l|h|b}{0..2} {ttl}",
    "{PERSIST|UNLINK} {s|z|l|h|b}{0..2}",
    "COPY {type}{0..2} {type}{0..2} DB {0..1} REPLACE",
    "MOVE {type}{0..2} {0..1}",
    "EVAL \"return redis.call('SADD', KEYS[1], redis.call('SCARD', KEYS[1]))\" 1 s{0..2}",
    "EVAL \"return redis.call('{SADD|SREM}', 's{0..2}', {element})\" 0",
    "EVAL \"return redis.call('RPUSH', 'l{0..2}', redis.call('INCR', 'w:{weight}'))\" 0",
    "EVAL \"return redis.call('ZADD', 'z{0..2}', 1, {element})\" 0",
];

/// Commands that are never part of a transaction.
const OTHER_COMMANDS: &[&str] = &[
    "SPOP s{0..1} {count}",
    "{BLPOP|BRPOP} l2 l3 0.03",
    "BLMOVE l2 l{0..1} LEFT RIGHT 0.03",
    "BLMPOP 0.03 2 l2 l1 LEFT COUNT {count}",
    "BZMPOP 0.03 2 z2 z1 MIN COUNT {count}",
    "SELECT {0|0|0|1}",
];

const DATABASE_WRITES: &[&str] = &["SWAPDB 0 1", "SWAPDB 0 1; SWAPDB 1 0", "{FLUSHALL|FLUSHDB} ASYNC"];

/// Each template creates one group of keys.
const FILLS: &[&str] = &[
    "SADD s{variant} {elements}",
    "ZADD z{variant} {pairs}",
    "DEL l{variant}; RPUSH l{variant} {elements}",
    "HSET h{variant} p 1 {pairs}",
    "SETRANGE b{variant} {max-offset} {element}; SETRANGE b{variant} {offset} {element}",
    "DEL x; EVAL \"for i = 1, {stream-length} do redis.call('XADD', 'x', '1-*', 'f', i) end\" 0; XGROUP CREATE x g 0",
    "DEL index; EVAL \"for i = 0, {max-weight} do redis.call('RPUSH', 'index', i) redis.call('SET', 'w:' .. i, i) \
     redis.call('HSET', 'o:' .. i, 'p', 1, 'f', -i) end\" 0",
    // The reply of `LRANGE wide` exceeds the output that a job may have unwritten.
    "DEL wide; EVAL \"for i = 1, {wide-length} do redis.call('RPUSH', 'wide', string.rep('x', 8000)) end\" 0",
];

/// The sizes of the values.
#[derive(Clone, Copy)]
pub struct ValueSizes {
    pub element_count: usize,
    pub string_bytes: usize,
    /// The number of 8 KB elements in the list `wide`.
    pub wide_element_count: usize,
}

pub struct Workload {
    rng: Rng,
    sizes: ValueSizes,
    /// The values of `{type}` and `{variant}`, which are constant within a template.
    key_prefix: char,
    variant: usize,
}

impl Workload {
    pub fn new(rng: Rng, sizes: ValueSizes) -> Self {
        Self { rng, sizes, key_prefix: 's', variant: 0 }
    }

    /// Returns the commands that create every key.
    pub fn generate_dataset(&mut self) -> Vec<Request> {
        let mut requests = Vec::new();
        for (variant, template) in [0, 1].into_iter().flat_map(|variant| FILLS.iter().map(move |it| (variant, it))) {
            self.variant = variant;
            if variant == 0 || template.contains("{variant}") {
                requests.extend(self.expand_template(template, Access::Write));
            }
        }
        requests
    }

    pub fn generate_read(&mut self) -> Vec<Request> {
        self.generate_from(READS, Access::Read)
    }

    /// Returns one or more commands that belong together, such as a transaction.
    pub fn generate_commands(&mut self) -> Vec<Request> {
        match self.rng.u8(..100) {
            0..25 => self.generate_read(),
            25..45 => self.generate_from(LARGE_WRITES, Access::Write),
            45..75 => self.generate_from(SMALL_WRITES, Access::Write),
            75..83 => self.generate_from(OTHER_COMMANDS, Access::Write),
            83..85 => self.generate_from(DATABASE_WRITES, Access::Write),
            85..95 => self.generate_from(FILLS, Access::Write),
            _ => self.generate_transaction(),
        }
    }

    fn generate_transaction(&mut self) -> Vec<Request> {
        // No hash is watched, because the time at which an expired field is deleted is unspecified.
        let mut requests = self.generate_from(&["WATCH {s|z|l}{0..2}", "UNWATCH"], Access::Write);
        requests.extend(self.generate_read());
        requests.push(Request::new("MULTI", Access::Write));
        for templates in [SMALL_WRITES, LARGE_WRITES, SMALL_WRITES] {
            requests.extend(self.generate_from(templates, Access::Write));
        }
        requests.push(Request::new("EXEC", Access::Write));
        requests
    }

    fn generate_from(&mut self, templates: &[&str], access: Access) -> Vec<Request> {
        (self.key_prefix, self.variant) = (['s', 'z', 'l', 'h', 'b'][self.rng.usize(..5)], self.rng.usize(..2));
        let template = templates[self.rng.usize(..templates.len())];
        self.expand_template(template, access)
    }

    fn expand_template(&mut self, mut template: &str, access: Access) -> Vec<Request> {
        let mut text = String::new();
        while let Some((literal, rest)) = template.split_once('{') {
            let (placeholder, rest) = rest.split_once('}').expect("the placeholder is closed");
            text.extend([literal, &self.expand_placeholder(placeholder)]);
            template = rest;
        }
        (text + template).split("; ").map(|line| Request::new(line, access)).collect()
    }

    fn expand_placeholder(&mut self, placeholder: &str) -> String {
        let (rng, ValueSizes { element_count, string_bytes, wide_element_count }) = (&mut self.rng, self.sizes);
        let mut join_elements = |count| Vec::from_iter((0..count).map(|_| rng.usize(..2 * element_count).to_string()));
        let number = match placeholder {
            "type" => return self.key_prefix.into(),
            "element" => return join_elements(1).join(" "),
            "elements" => return join_elements(element_count).join(" "),
            "pairs" => return join_elements(2 * element_count).join(" "),
            "variant" => self.variant,
            "count" => rng.usize(1..element_count / 2),
            "offset" => rng.usize(..string_bytes),
            "max-offset" => string_bytes,
            "weight" => rng.usize(..WEIGHT_COUNT),
            "max-weight" => WEIGHT_COUNT - 1,
            "stream-length" => element_count / 4,
            "wide-length" => wide_element_count,
            "ttl" => rng.usize(1..30),
            _ if let Some((min, max)) = placeholder.split_once("..") => {
                rng.usize(min.parse::<usize>().unwrap()..=max.parse().unwrap())
            }
            _ => return rng.choice(Vec::from_iter(placeholder.split('|'))).unwrap().to_owned(),
        };
        number.to_string()
    }
}
