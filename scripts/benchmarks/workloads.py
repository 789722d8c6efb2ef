"""The datasets of `measure-performance --suite wide`, and the workloads that are measured on each."""

from typing import NamedTuple


class Workload(NamedTuple):
    """A load for memtier_benchmark, which cycles through the `;`-separated `commands`.

    `__key__` expands to the dataset's `key_prefix` and a random number from 1 to its `item_count`.
    """

    commands: str
    variant: str = ""
    memtier_flags: str = ""
    pipeline_depth: int = 16
    connection_count: int = 50

    @property
    def title(self) -> str:
        names = ", ".join(dict.fromkeys(command.split()[0] for command in self.commands.split(";")))
        return f"{names} {self.variant}".strip()


class Dataset(NamedTuple):
    """The Lua statement `populate_script` runs for each `i` from 1 to `item_count`, with `key` and `value` defined.

    `call` is a local alias of `redis.call`.
    """

    title: str
    item_count: int
    populate_script: str
    workloads: list[Workload]
    value_size: int = 32
    key_prefix: str = "k"
    tls: bool = False
    appendonly: bool = False


GET, SET, POPULATE_STRING = "GET __key__", "SET __key__ __data__", "call('SET', key, value)"
EVAL_SET_IF_EXISTS = (
    "EVAL \"if redis.call('GET',KEYS[1]) then return redis.call('SET',KEYS[1],ARGV[1]) end\" 1 __key__ __data__"
)

DATASETS = [
    Dataset(
        "500k strings of 32 B",
        500_000,
        POPULATE_STRING,
        [
            Workload(GET, "unpipelined", pipeline_depth=1),
            Workload(GET, "on 1 connection", connection_count=1),
            Workload(GET, "on 5,000 connections", connection_count=5000),
            Workload(GET, "in RESP3", "--protocol=resp3"),
            Workload(GET, "on a Unix socket", "--unix-socket"),
            Workload(GET, "with Zipf-distributed keys", "--command-key-pattern=Z"),
            Workload("MGET" + " __key__" * 10, "of 10"),
            Workload(f"MULTI;{SET};{GET};EXEC"),
            Workload(EVAL_SET_IF_EXISTS),
            Workload(f"{SET} EX 1000", "with EX"),
            Workload("EXPIRE __key__ 2000;TTL __key__"),
            Workload(f"DEL __key__;{SET} NX"),
        ],
    ),
    Dataset("500k strings of 32 B, with TLS", 500_000, POPULATE_STRING, [Workload(GET), Workload(SET)], tls=True),
    Dataset(
        "500k strings of 32 B, with the AOF",
        500_000,
        POPULATE_STRING,
        [Workload(SET), Workload(f"{SET};{GET}")],
        appendonly=True,
    ),
    Dataset("500k counters of 8 B", 500_000, "call('SET', key, 10000000)", [Workload("INCR __key__")]),
    Dataset("200k keys of 200 B", 200_000, POPULATE_STRING, [Workload(f"{SET};{GET}")], key_prefix="k" * 194),
    Dataset("100k strings of 1 KB", 100_000, POPULATE_STRING, [Workload(GET), Workload(SET)], value_size=1000),
    Dataset(
        "100 strings of 1 MB",
        100,
        POPULATE_STRING,
        [Workload(command, "unpipelined", pipeline_depth=1) for command in (GET, SET)],
        value_size=1 << 20,
    ),
    Dataset(
        "200k hashes of 4 fields",
        200_000,
        "call('HSET', key, 'a', value, 'b', value, 'c', value, 'n', 1)",
        [Workload("HGETALL __key__"), Workload("HSET __key__ b __data__;HINCRBY __key__ n 1")],
    ),
    Dataset(
        "200k lists of 4 elements",
        200_000,
        "call('RPUSH', key, value, value, value, value)",
        [Workload("LRANGE __key__ 0 -1"), Workload("LPUSH __key__ __data__;RPOP __key__")],
    ),
    Dataset(
        "200k sets of 4 members", 200_000, "call('SADD', key, 'a', 'b', 'c', i)", [Workload("SINTER __key__ __key__")]
    ),
    Dataset(
        "200k sorted sets of 4 members",
        200_000,
        "call('ZADD', key, 1, 'a', 2, 'b', 3, 'c', i, 'd')",
        [Workload("ZRANGE __key__ 0 -1 WITHSCORES"), Workload("ZINCRBY __key__ 1.5 b"), Workload("SORT __key__ ALPHA")],
    ),
    Dataset(
        "One hash of 500k fields",
        500_000,
        "call('HSET', 'h', key, value)",
        [Workload("HSET h __key__ __data__;HGET h __key__")],
    ),
    Dataset(
        "One set of 500k members",
        500_000,
        "call('SADD', 's', key)",
        [Workload("SADD s __key__;SREM s __key__;SISMEMBER s __key__")],
    ),
    Dataset(
        "One list of 500k elements",
        500_000,
        "call('RPUSH', 'l', value)",
        [Workload("RPUSH l __data__;LPOP l"), Workload("LRANGE l 250000 250019", "of 20")],
    ),
    Dataset(
        "One sorted set of 200k members",
        200_000,
        "call('ZADD', 'z', i * 7919 % 200003, key)",
        [
            Workload("ZINCRBY z 5000 __key__"),
            Workload("ZRANK z __key__"),
            Workload("ZRANGE z 100000 100019", "of 20"),
            Workload("ZADD z 0 __key__", "with equal scores"),
        ],
    ),
    Dataset(
        "One stream of 200k entries",
        200_000,
        "call('XADD', 'x', i, 'f', value)",
        [Workload("XRANGE x 100000 + COUNT 10", "of 10"), Workload("XADD x MAXLEN ~ 200000 * f __data__")],
    ),
    Dataset(
        "50k geospatial locations",
        50_000,
        "call('GEOADD', 'g', i * 7919 % 5003 / 500, i * 104729 % 5009 / 500, key)",
        [Workload("GEOSEARCH g FROMMEMBER __key__ BYRADIUS 10 km ASC")],
    ),
    Dataset("10k HyperLogLogs", 10_000, "call('PFADD', key, 1)", [Workload("PFADD __key__ __key__")]),
    Dataset(
        "50k bitmaps of 1 KB",
        50_000,
        "call('SETBIT', key, 7999, 1)",
        [Workload("SETBIT __key__ 77 1;BITCOUNT __key__")],
    ),
]
