"""Runs memtier_benchmark against a server."""

import json
import tempfile
from typing import Any

from common.process import TIMEOUT_SECONDS, ScriptError, run_program
from common.servers import HOST, Server


def run_memtier(server: Server, *flags: str) -> dict[str, Any]:
    """Returns the totals of the JSON report. A `--unix-socket` flag without a value selects the socket of `server`."""
    address_flags = [f"--server={HOST}", f"--port={server.port}", *server.tls_client_flags]
    if "--unix-socket" in flags:
        address_flags = [f"--unix-socket={server.unix_socket}"]
        flags = tuple(flag for flag in flags if flag != "--unix-socket")
    with tempfile.NamedTemporaryFile(suffix=".json") as report:
        output_flags = ["--hide-histogram", f"--json-out-file={report.name}"]
        run_program("memtier_benchmark", *address_flags, *output_flags, *flags, timeout=10 * TIMEOUT_SECONDS)
        totals: dict[str, Any] = json.load(report)["ALL STATS"]["Totals"]
    if not totals["Count"] or totals.get("Connection Errors"):
        raise ScriptError(f"memtier_benchmark {' '.join(flags)} received no replies or had connection errors")
    return totals
