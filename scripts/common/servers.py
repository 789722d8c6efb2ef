"""Runs ternkv, Redis, Valkey or Sentinel as a daemon on loopback. Linux only: process state is read from /proc."""

import json
import os
import signal
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from common.certificates import generate_certificates
from common.process import ScriptError, run_program, wait_until

HOST = "127.0.0.1"


@dataclass
class Server:
    """A daemon whose pidfile (`pid`) and Unix socket (`socket`) are in the directory of `config_path`."""

    binary: Path
    config_path: Path
    port: int
    tls_client_flags: list[str] = field(default_factory=list)
    pid: int = 0

    @property
    def unix_socket(self) -> Path:
        return self.config_path.with_name("socket")

    def start(self) -> None:
        pidfile = self.config_path.with_name("pid")
        for stale_path in pidfile, self.unix_socket:
            stale_path.unlink(missing_ok=True)
        run_program(self.binary, self.config_path)
        # With Redis and Valkey, the parent process exits before the daemon listens. Every server opens its Unix socket
        # after its TCP port.
        wait_until(
            f"{self.binary} is listening",
            lambda: self.unix_socket.exists() and pidfile.exists() and pidfile.read_text() != "",
        )
        self.pid = int(pidfile.read_text())

    def stop(self) -> None:
        """Sends SIGTERM. If the process does not exit in time, sends SIGKILL and raises `ScriptError`."""
        if self.is_running():
            os.kill(self.pid, signal.SIGTERM)
        try:
            wait_until(f"{self.binary} exits", lambda: not self.is_running())
        except ScriptError:
            os.kill(self.pid, signal.SIGKILL)
            raise

    def kill(self) -> None:
        """Simulates a crash with SIGKILL, so the server saves nothing."""
        os.kill(self.pid, signal.SIGKILL)
        wait_until(f"{self.binary} exits after SIGKILL", lambda: not self.is_running() and not is_listening(self.port))

    def is_running(self) -> bool:
        """A zombie process counts as not running."""
        try:
            return Path(f"/proc/{self.pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
        except OSError:
            return False

    def get_cpu_time_ns(self) -> int:
        """Returns the cumulative CPU time of all threads, including exited ones, and of all reaped child processes."""
        # Linux's encoding of the clock that clock_getcpuclockid(3) returns.
        process_clock_id = ~self.pid << 3 | 2
        stat_fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(") ")[2].split()
        cutime_ticks, cstime_ticks = map(int, stat_fields[13:15])
        children_ns = (cutime_ticks + cstime_ticks) * 10**9 // os.sysconf("SC_CLK_TCK")
        return time.clock_gettime_ns(process_clock_id) + children_ns

    def get_main_thread_cpu_time_ns(self) -> int:
        return int(Path(f"/proc/{self.pid}/schedstat").read_text().split()[0])

    def get_rss_bytes(self) -> int:
        return int(Path(f"/proc/{self.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    def list_open_files(self) -> list[str]:
        """Returns the target of each open file descriptor."""
        return sorted(str(link.readlink()) for link in Path(f"/proc/{self.pid}/fd").iterdir())


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


ALLOCATED_PORTS: set[int] = set()


def allocate_port() -> int:
    """Returns a free port. No port is returned twice, since its server may be stopped or not yet started."""
    while True:
        with socket.socket() as probe:
            probe.bind((HOST, 0))
            port = int(probe.getsockname()[1])
        if port not in ALLOCATED_PORTS:
            ALLOCATED_PORTS.add(port)
            return port


def build_cluster_settings() -> dict[str, object]:
    """Returns the `overrides` that make `run_server` start a cluster node."""
    return {"cluster-enabled": "yes", "cluster-port": allocate_port()}


@contextmanager
def run_server(
    binary: Path, config_name: str, io_threads: int | str, tls: bool = False, /, **overrides: object
) -> Iterator[Server]:
    """Runs a server in a temporary directory. Its config file is TOML if `config_name` ends in `.toml`.

    Persistence is disabled unless the settings in `overrides` enable it. With `tls`, the TCP port requires TLS.
    """
    with tempfile.TemporaryDirectory(prefix="ternkv-") as directory_name:
        directory, port = Path(directory_name), allocate_port()
        pidfile, logfile, unix_socket = directory / "pid", directory / "log", directory / "socket"
        certificates = generate_certificates(directory) if tls else None
        settings: dict[str, object] = {
            "daemonize": "yes",
            "io-threads": io_threads,
            "bind": HOST,
            "port": port,
            "unixsocket": str(unix_socket),
            "dir": directory_name,
            "pidfile": str(pidfile),
            "logfile": str(logfile),
            "save": "",
            "appendonly": "no",
            **(certificates.get_server_settings(port) if certificates else {}),
            **overrides,
        }
        separator = " = " if config_name.endswith(".toml") else " "
        lines = [f"{key}{separator}{json.dumps(value, ensure_ascii=False)}\n" for key, value in settings.items()]
        (directory / config_name).write_text("".join(lines))
        server = Server(binary, directory / config_name, port, certificates.get_client_flags() if certificates else [])
        server.start()
        try:
            yield server
        finally:
            has_exited = not server.is_running()
            server.stop()
            if has_exited:
                log_tail = logfile.read_text(errors="replace")[-4000:]
                raise ScriptError(f"{binary} exited unexpectedly. End of its log:\n{log_tail}")
