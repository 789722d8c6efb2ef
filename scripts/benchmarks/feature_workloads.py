"""The datasets of `measure-performance --suite features`: the types and commands that only Redis or only Valkey has."""

from typing import NamedTuple

from workloads import Dataset, Workload


class Feature(NamedTuple):
    """The `datasets` run on the servers that have `required_command`, with the additional `settings`."""

    required_command: str
    datasets: list[Dataset]
    settings: tuple[str, ...] = ()


# With this key prefix, `__key__` expands to a number, which can be an index or a bit offset.
NUMERIC_PREFIX = "1"

FEATURES = [
    Feature(
        "ARSET",
        [
            Dataset(
                "200k arrays of 4 elements",
                200_000,
                "call('ARSET', key, 0, value, value, i, 'a')",
                [Workload("ARSET __key__ 1 __data__;ARGET __key__ 0"), Workload("ARGETRANGE __key__ 0 3")],
            ),
            Dataset(
                "One array of 500k elements",
                500_000,
                "call('ARSET', 'a', key, value)",
                [Workload("ARSET a __key__ __data__;ARGET a __key__"), Workload("ARSCAN a __key__ 9999999 LIMIT 20")],
                key_prefix=NUMERIC_PREFIX,
            ),
        ],
    ),
    Feature(
        "SADDEX",
        [
            Dataset(
                "200k sets of 4 members with TTLs",
                200_000,
                "call('SADDEX', key, 'EX', 9999, 'MEMBERS', 4, 'a', 'b', 'c', i)",
                [Workload("SEXPIRE __key__ 9999 MEMBERS 1 b;STTL __key__ MEMBERS 1 a")],
            ),
            Dataset(
                "One set of 500k members with TTLs",
                500_000,
                "call('SADDEX', 's', 'EX', 9999, 'MEMBERS', 1, key)",
                [Workload("SADDEX s EX 9999 MEMBERS 1 __key__;STTL s MEMBERS 1 __key__")],
            ),
        ],
    ),
    Feature(
        "BITRANGEINTARRAY",
        [
            Dataset(
                "200k compressed bitmaps of 4 bits",
                200_000,
                "for offset = 1, 4 do call('SETBIT', key, offset * i, 1) end",
                [Workload("SETBIT __key__ 77 1;GETBIT __key__ 78;BITCOUNT __key__")],
            ),
            Dataset(
                "One compressed bitmap of 500k bits",
                500_000,
                "call('SETBIT', 'b', i * 8191, 1)",
                [
                    Workload("SETBIT b __key__ 1;GETBIT b __key__"),
                    Workload("BITRANGEINTARRAY b __key__ -1 BIT LIMIT 20"),
                ],
                key_prefix=NUMERIC_PREFIX,
            ),
        ],
        settings=("bitmap-default-roaring", "yes"),
    ),
    Feature(
        "XIDMPRECORD",
        [
            Dataset(
                "50k streams with one producer",
                50_000,
                "call('XADD', key, 'IDMP', 'p', i, '*', 'f', value)",
                [Workload("XADD __key__ IDMP p __key__ MAXLEN 4 * f __data__", "IDMP")],
            ),
            Dataset(
                "One stream with 1k producers",
                200_000,
                "call('XADD', 'x', 'IDMP', i % 1000, key, '*', 'f', value)",
                [Workload("XADD x IDMPAUTO p MAXLEN ~ 200000 * f __key__", "IDMPAUTO")],
            ),
        ],
        settings=("stream-idmp-duration", "9999"),
    ),
    Feature(
        "LMOVEM",
        [
            Dataset(
                "100k lists and sorted sets of 4 elements",
                100_000,
                "call('RPUSH', key, value, value, value, value) "
                "call('ZADD', 'z' .. key, 1, 'a', 2, 'b', 3, 'c', i, 'd')",
                [
                    Workload("LMOVEM __key__ __key__ LEFT RIGHT COUNT 2 BULK"),
                    Workload("ZMOVE z__key__ z__key__ MIN"),
                ],
            ),
            Dataset(
                "Lists and sorted sets of 200k elements",
                400_000,
                "call('RPUSH', 'l' .. i % 2, value) call('ZADD', 'z' .. i % 2, i * 7919 % 200003, key)",
                [
                    Workload("LMOVEM l0 l1 LEFT RIGHT COUNT 20 BULK;LMOVEM l1 l0 LEFT RIGHT COUNT 20 BULK", "of 20"),
                    Workload("ZMOVEMEMBER z0 z1 MEMBERS 1 __key__;ZMOVEMEMBER z1 z0 MEMBERS 1 __key__"),
                ],
            ),
            Dataset(
                "100k sets of 4 members",
                100_000,
                "call('SADD', key, 'a', 'b', 'c', i)",
                [Workload("SUNIONCARD 2 __key__ __key__;SDIFFCARD 2 __key__ __key__")],
            ),
            Dataset(
                "200 sets of 1k members",
                200,
                "for member = 1, 1000 do call('SADD', key, 'm' .. member * i % 3001) end",
                [Workload("SUNIONCARD 2 __key__ __key__;SDIFFCARD 2 __key__ __key__", connection_count=4)],
            ),
        ],
    ),
    Feature(
        "PHSET",
        [
            Dataset(
                "200k path hashes of 2 paths",
                200_000,
                "call('PHMSET', key, '/a', 'FIELDS', 2, 'f', value, 'n', i, '/a/b', 'FIELDS', 1, 'f', value)",
                [Workload("PHSET __key__ /a FIELDS 1 f __data__;PHGET __key__ /a/b f")],
            ),
            Dataset(
                "One path hash of 500k paths",
                500_000,
                "call('PHSET', 'p', key, 'FIELDS', 1, 'f', value)",
                [Workload("PHSET p __key__ FIELDS 1 f __data__;PHGET p __key__ f"), Workload("PHPREFIXES p __key__")],
            ),
        ],
    ),
]
