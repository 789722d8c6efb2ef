"""The suites of `measure-performance --suite`.

Each suite runs against one server implementation, and yields a metric, a workload title and a value for each figure.
Each metric becomes a table. A suite's docstring is printed above its tables.
"""

import math
import shlex
import socket
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import large_commands
from common.binaries import get_redis_tool
from common.process import TIMEOUT_SECONDS, ScriptError, run_program, wait_until
from common.servers import HOST, Server, build_cluster_settings
from feature_workloads import FEATURES
from memtier import run_memtier
from options import Options
from pubsub_load import PubSubLoad
from workloads import DATASETS, GET, POPULATE_STRING, SET, Dataset, Workload


class Metric(NamedTuple):
    title: str
    is_higher_better: bool = False

    def select_best(self, values: Iterable[float]) -> float:
        """NaN stands for a missing figure, in `values` and in the result."""
        figures = [value for value in values if not math.isnan(value)]
        return max(figures, default=math.nan) if self.is_higher_better else min(figures, default=math.nan)

    def compute_gain(self, figures: list[float]) -> float:
        """Returns the factor by which the first of `figures` is better than the best of the others."""
        ratio = figures[0] / self.select_best(figures[1:])
        return ratio if self.is_higher_better else 1 / ratio


CPU_TIME = Metric("Server CPU per command, ns")
THROUGHPUT = Metric("Commands per second", is_higher_better=True)
P99_LATENCY = Metric("p99 latency, ms")
LATENCY = Metric("Latency, ms")
LONGEST_WAIT = Metric("Longest wait of a GET, ms")
DURATION = Metric("Duration of the command, ms")
MEMORY = Metric("Resident bytes per item")

# `run_server` with all arguments bound except `tls` and `overrides`.
ServerFactory = Callable[..., AbstractContextManager[Server]]
Measurements = Iterator[tuple[Metric, str, float]]


def execute_command(server: Server, *command: object) -> str:
    redis_cli = get_redis_tool("redis-cli")
    return run_program(redis_cli, "-e", "-s", server.unix_socket, *command, timeout=10 * TIMEOUT_SECONDS)


def wait_for_aof_rewrite(server: Server) -> None:
    """Redis and Valkey rewrite in a child process, whose CPU time is reported only after it has exited."""
    idle_fields = "aof_rewrite_in_progress:0", "aof_rewrite_scheduled:0"
    wait_until(
        "the AOF rewrite completes",
        lambda: set(idle_fields) <= set(execute_command(server, "INFO", "persistence").split()),
    )


def build_string_dataset(key_count: int) -> Dataset:
    return Dataset("", key_count, POPULATE_STRING, [])


def load_dataset(server: Server, dataset: Dataset) -> None:
    execute_command(server, "FLUSHALL", "SYNC")
    loop = f"for i = 1, {dataset.item_count} do local key = '{dataset.key_prefix}' .. i {dataset.populate_script} end"
    execute_command(server, "EVAL", f"local call, value = redis.call, string.rep('v', {dataset.value_size}) {loop}", 0)
    wait_for_aof_rewrite(server)


def measure_bytes_per_item(server: Server, dataset: Dataset) -> float:
    """Loads `dataset`, and returns the growth of resident memory per item one second later."""
    rss_bytes_before = server.get_rss_bytes()
    load_dataset(server, dataset)
    time.sleep(1)
    return (server.get_rss_bytes() - rss_bytes_before) / dataset.item_count


def run_workload(server: Server, dataset: Dataset, workload: Workload, seconds: int) -> dict[str, Any]:
    """Returns memtier_benchmark's totals."""
    totals = run_memtier(
        server,
        "--key-minimum=1",
        f"--key-maximum={dataset.item_count}",
        f"--key-prefix={dataset.key_prefix}",
        f"--data-size={dataset.value_size}",
        "--threads=1",
        f"--clients={workload.connection_count}",
        f"--pipeline={workload.pipeline_depth}",
        "--distinct-client-seed",
        f"--test-time={seconds}",
        *(f"--command={command}" for command in workload.commands.split(";")),
        *shlex.split(workload.memtier_flags),
    )
    if "errorstat_" in (error_stats := execute_command(server, "INFO", "errorstats")):
        raise ScriptError(f"{workload.commands} received error replies: {error_stats}")
    return totals


def measure_cpu_ns_per_command(server: Server, run_load: Callable[[], dict[str, Any]]) -> tuple[float, dict[str, Any]]:
    """Calls `run_load`, which returns memtier_benchmark's totals. Also returns those totals."""
    cpu_ns_before = server.get_cpu_time_ns()
    totals = run_load()
    wait_for_aof_rewrite(server)
    return (server.get_cpu_time_ns() - cpu_ns_before) / totals["Count"], totals


def measure_workload(server: Server, dataset: Dataset, workload: Workload, options: Options) -> float:
    """Returns the server's CPU nanoseconds per command."""
    return measure_cpu_ns_per_command(server, partial(run_workload, server, dataset, workload, options.seconds))[0]


def assign_all_slots(server: Server) -> None:
    execute_command(server, "CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    wait_until("cluster_state is ok", lambda: "cluster_state:ok" in execute_command(server, "CLUSTER", "INFO"))


def measure_mixed_load(run_server: ServerFactory, options: Options) -> Measurements:
    """SET and GET on random keys. The load generator limits the throughput of deep pipelines."""
    settings = build_cluster_settings() if options.cluster else {}
    loads = [("1 connection", 1, 1, 1)] if 1 in options.pipelines else []
    for depth in options.pipelines:
        title = f"Pipeline {depth}" if depth > 1 else f"{options.load_threads * options.connections:,} connections"
        loads.append((title, options.load_threads, options.connections, depth))
    with run_server(options.tls, appendonly=options.appendonly, **settings) as server:
        if options.cluster:
            assign_all_slots(server)
        key_flags = "--key-minimum=1", f"--key-maximum={options.keys}", f"--data-size={options.value_size}"
        run_load = partial(run_memtier, server, *key_flags)
        run_load(
            "--key-pattern=P:P", "--requests=allkeys", "--ratio=1:0", "--threads=1", "--clients=1", "--pipeline=200"
        )
        wait_for_aof_rewrite(server)
        run_load = partial(run_load, f"--ratio={options.ratio}", f"--test-time={options.seconds}")
        for title, thread_count, client_count, depth in loads:
            flags = f"--threads={thread_count}", f"--clients={client_count}", f"--pipeline={depth}"
            cpu_ns, totals = measure_cpu_ns_per_command(server, partial(run_load, "--distinct-client-seed", *flags))
            if totals["Misses/sec"]:
                raise ScriptError(f"memtier_benchmark {' '.join(flags)} reported keyspace misses")
            yield CPU_TIME, title, cpu_ns
            yield THROUGHPUT, title, totals["Ops/sec"]
            yield P99_LATENCY, title, totals["Percentile Latencies"]["p99.00"]


def measure_pubsub(run_server: ServerFactory, options: Options) -> Measurements:
    """PUBLISH, from this script, which limits the throughput. Latency ends when all subscribers have the messages."""
    with run_server(appendonly=options.appendonly) as server:
        for subscriber_count, depth in product(options.subscribers, options.pipelines):
            with PubSubLoad(server, options.publishers, subscriber_count) as load:
                cpu_ns_before = server.get_cpu_time_ns()
                durations = load.publish_batches(b"x" * options.value_size, depth, options.seconds)
                cpu_ns = server.get_cpu_time_ns() - cpu_ns_before
            wait_until(
                "all subscribers are disconnected", lambda: not execute_command(server, "PUBSUB", "CHANNELS").strip()
            )
            title = f"To {subscriber_count:,}, pipeline {depth}"
            command_count = len(durations) * options.publishers * depth
            yield CPU_TIME, title, cpu_ns / command_count
            yield THROUGHPUT, title, command_count / sum(durations)
            yield P99_LATENCY, title, statistics.quantiles(durations, n=100, method="inclusive")[98] * 1000


def measure_all_workloads(run_server: ServerFactory, options: Options) -> Measurements:
    """50 connections, pipeline depth 16 and no persistence, unless the row says otherwise."""
    for dataset in DATASETS:
        if options.filter not in dataset.title:
            continue
        with run_server(dataset.tls, appendonly="yes" if dataset.appendonly else "no") as server:
            load_dataset(server, dataset)
            for workload in dataset.workloads:
                cpu_ns = measure_workload(server, dataset, workload, options)
                yield CPU_TIME, f"{dataset.title}: {workload.title}", cpu_ns


def measure_features(run_server: ServerFactory, options: Options) -> Measurements:
    """50 connections, pipeline depth 16 and no persistence. A server that lacks a feature has no figure for it."""
    for feature in FEATURES:
        for dataset in feature.datasets:
            if options.filter not in dataset.title:
                continue
            with run_server(appendonly="no") as server:
                if not execute_command(server, "COMMAND", "INFO", feature.required_command).strip():
                    break
                if feature.settings:
                    execute_command(server, "CONFIG", "SET", *feature.settings)
                yield MEMORY, dataset.title, measure_bytes_per_item(server, dataset)
                for workload in dataset.workloads:
                    cpu_ns = measure_workload(server, dataset, workload, options)
                    yield CPU_TIME, f"{dataset.title}: {workload.title}", cpu_ns


def measure_latency(run_server: ServerFactory, options: Options) -> Measurements:
    """SET and GET at 20,000 commands/s from 20 connections for 3 s, with 2M values of 32 bytes and no AOF."""
    dataset = build_string_dataset(2_000_000)
    workload = Workload(f"{SET};{GET}", memtier_flags="--rate-limiting=1000", pipeline_depth=1, connection_count=20)
    with run_server() as server:

        def measure_latency_during_command(label: str, *command: object) -> Measurements:
            """Runs the workload, and executes `command` 0.5 s after its start."""
            timer = threading.Timer(0.5, execute_command, (server, *command))
            timer.start()
            percentiles = run_workload(server, dataset, workload, 3)["Percentile Latencies"]
            timer.join()
            yield LATENCY, f"{label}, p99", percentiles["p99.00"]
            yield LATENCY, f"{label}, p99.9", percentiles["p99.90"]

        load_dataset(server, dataset)
        single_client_totals = run_workload(server, dataset, Workload(GET, pipeline_depth=1, connection_count=1), 1)
        yield LATENCY, "Single client, mean", 1000 / single_client_totals["Ops/sec"]
        yield from measure_latency_during_command("No background work", "PING")
        yield from measure_latency_during_command("During a snapshot", "BGSAVE")
        wait_until(
            "BGSAVE completes", lambda: "rdb_bgsave_in_progress:0" in execute_command(server, "INFO", "persistence")
        )
        execute_command(server, "CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
        used_memory = int(execute_command(server, "INFO", "memory").partition("used_memory:")[2].split()[0])
        yield from measure_latency_during_command(
            "While half of the data is evicted", "CONFIG", "SET", "maxmemory", used_memory // 2
        )
        execute_command(server, "CONFIG", "SET", "maxmemory", 0)
        expires_at = int(time.time()) + 6
        load_dataset(server, dataset._replace(populate_script=f"call('SET', key, value, 'EXAT', {expires_at})"))
        time.sleep(max(0, expires_at - 0.5 - time.time()))
        yield from measure_latency_during_command("While all keys expire", "PING")


def measure_scalability(run_server: ServerFactory, options: Options) -> Measurements:
    """GET and SET at pipeline depth 16 without persistence, with 1M keys and 50 connections unless stated."""
    dataset, workload = build_string_dataset(1_000_000), Workload(f"{SET};{GET}")
    with run_server(maxclients=12_000) as server, ExitStack() as blocked_clients:
        load_dataset(server, dataset)
        yield CPU_TIME, "1M keys", measure_workload(server, dataset, workload, options)
        for count in 500, 5000:
            cpu_ns = measure_workload(server, dataset, workload._replace(connection_count=count), options)
            yield CPU_TIME, f"{count:,} connections", cpu_ns
        for previous_count, count in (0, 1000), (1000, 10_000):
            for index in range(previous_count, count):
                connection = blocked_clients.enter_context(socket.create_connection((HOST, server.port)))
                connection.send(b"BLPOP q%d 999\n" % index)
            wait_until(
                f"{count} clients are blocked",
                lambda: f"blocked_clients:{count}" in execute_command(server, "INFO", "clients"),  # noqa: B023
            )
            yield CPU_TIME, f"{count:,} blocked clients", measure_workload(server, dataset, workload, options)
        blocked_clients.close()
        large_dataset = build_string_dataset(10_000_000)
        load_dataset(server, large_dataset)
        yield CPU_TIME, "10M keys", measure_workload(server, large_dataset, workload, options)


def measure_memory(run_server: ServerFactory, options: Options) -> Measurements:
    """Measured one second after 1M items were stored. Values are 32 bytes long."""
    populate_scripts = {
        "String": POPULATE_STRING,
        "String with a TTL": "call('SET', key, value, 'EX', 9999)",
        "Hash of 3 fields": "call('HSET', key, 'a', value, 'b', i, 'c', 1)",
        "Field of one hash": "call('HSET', 'h', key, value)",
        "Member of one set": "call('SADD', 's', key)",
        "Member of one sorted set": "call('ZADD', 'z', i * 7919 % 1000003, key)",
        "Element of one list": "call('RPUSH', 'l', value)",
        "Entry of one stream": "call('XADD', 'x', i, 'f', value)",
    }
    for label, populate_script in populate_scripts.items():
        with run_server() as server:
            yield MEMORY, label, measure_bytes_per_item(server, Dataset(label, 1_000_000, populate_script, []))


def measure_large_commands(run_server: ServerFactory, options: Options) -> Measurements:
    """One command on 2M elements, while another client sends one GET per millisecond."""
    with run_server() as server:
        load_dataset(server, Dataset("", large_commands.ELEMENT_COUNT, large_commands.POPULATE_SCRIPT, []))
        for command in large_commands.COMMANDS:
            timing = large_commands.time_command(server.port, command)
            yield LONGEST_WAIT, f"`{command}`", timing.longest_wait_ms
            yield DURATION, f"`{command}`", timing.duration_ms
            execute_command(server, "DEL", "result")
            # A server may free that result in the background.
            time.sleep(1)


SUITES: dict[str, Callable[[ServerFactory, Options], Measurements]] = {
    "mixed": measure_mixed_load,
    "pubsub": measure_pubsub,
    "wide": measure_all_workloads,
    "features": measure_features,
    "latency": measure_latency,
    "large": measure_large_commands,
    "growth": measure_scalability,
    "memory": measure_memory,
}
