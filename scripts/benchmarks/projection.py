"""`measure-performance --suite threads`: projects the throughput of ternkv on a machine with more cores.

The main thread's cost comes from `benches/many_clients.rs`, which saturates it in process. A server on a small machine
cannot be saturated, so its main thread's CPU time mostly measures wake-ups. The IO thread's cost comes from a server.
"""

import re
import statistics
from pathlib import Path

from common.binaries import REPOSITORY_ROOT
from common.process import ScriptError, run_program
from common.servers import run_server
from options import Options
from suites import build_string_dataset, load_dataset, run_workload
from workloads import GET, SET, Workload

# The depths that `benches/many_clients.rs` measures.
PIPELINE_DEPTHS = [1, 16, 64]
# The maximum number of IO threads that `io-threads auto` uses, by core count.
IO_THREAD_COUNTS = {4: 2, 8: 5, 16: 11}
RATE_PREFIXES = {"": 1, "K": 1e3, "M": 1e6, "G": 1e9}


def measure_main_thread_ns(options: Options) -> dict[int, float]:
    """Returns the nanoseconds per command by pipeline depth, as the mean of the GET and SET benchmarks."""
    cargo_command = ["cargo", "bench", f"--manifest-path={REPOSITORY_ROOT / 'Cargo.toml'}", "--"]
    command = [options.microbenchmarks.resolve(), "--bench"] if options.microbenchmarks else cargo_command
    output = run_program(*command, "many_clients", timeout=None)
    # A result is a line that starts with the depth, and a line with the fastest, slowest, median and mean rates.
    results = re.findall(r"─ (\d+) .*\n(?:.*?item/s){2}.*?([\d.]+) (\w?)item/s", output)
    if sorted(int(depth) for depth, _, _ in results) != sorted(2 * PIPELINE_DEPTHS):
        raise ScriptError(f"expected GET and SET results for the depths {PIPELINE_DEPTHS}, got:\n{output}")
    costs = [(int(depth), 1e9 / float(rate) / RATE_PREFIXES[prefix]) for depth, rate, prefix in results]
    return {depth: statistics.mean(ns for other, ns in costs if other == depth) for depth in PIPELINE_DEPTHS}


def measure_io_thread_ns(binary: Path, options: Options) -> dict[int, float]:
    """Returns the CPU nanoseconds per command outside the main thread, by pipeline depth."""
    dataset, costs = build_string_dataset(1_000_000), {}
    with run_server(binary, "config.toml", 2) as server:
        load_dataset(server, dataset)
        for depth in PIPELINE_DEPTHS:
            ns_before = server.get_cpu_time_ns() - server.get_main_thread_cpu_time_ns()
            totals = run_workload(server, dataset, Workload(f"{SET};{GET}", pipeline_depth=depth), options.seconds)
            costs[depth] = (server.get_cpu_time_ns() - server.get_main_thread_cpu_time_ns() - ns_before) / totals[
                "Count"
            ]
    return costs


def print_projection(binary: Path, options: Options) -> None:
    rounds = [(measure_main_thread_ns(options), measure_io_thread_ns(binary, options)) for _ in range(options.rounds)]
    main_ns, io_ns = (
        [statistics.median(costs[depth] for costs in samples) for depth in PIPELINE_DEPTHS]
        for samples in zip(*rounds, strict=True)
    )
    print(f"Median of {options.rounds}. Equal shares of GET and SET on 1M keys, without persistence.\n")
    print(f"| | {' | '.join(f'Pipeline {depth}' for depth in PIPELINE_DEPTHS)} |\n|---|--:|--:|--:|")
    for label, costs in ("Main thread", main_ns), ("IO thread", io_ns):
        print(f"| {label}, measured ns per command | {' | '.join(f'{ns:,.0f}' for ns in costs)} |")
    for core_count, thread_count in IO_THREAD_COUNTS.items():
        rates = [min(1e9 / main, thread_count * 1e9 / io) for main, io in zip(main_ns, io_ns, strict=True)]
        cells = " | ".join(f"{float(f'{rate:.2g}'):,.0f}" for rate in rates)
        print(f"| {core_count} cores, {thread_count} IO threads, projected commands/s | {cells} |")
