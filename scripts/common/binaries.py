"""Builds ternkv, and installs the reference servers (Redis and Valkey) that it is compared with."""

import json
import subprocess
from functools import cache
from pathlib import Path

from common.process import ScriptError, run_program

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]


def build_ternkv(profile: str) -> Path:
    """Builds ternkv with the Cargo profile `profile`, and returns the path of the binary."""
    command = ["cargo", "build", "--bin", "ternkv", "--profile", profile, "--message-format=json-render-diagnostics"]
    # Cargo searches for `.cargo/config.toml` from the working directory.
    result = subprocess.run(command, cwd=REPOSITORY_ROOT, stdout=subprocess.PIPE, check=False)
    if result.returncode != 0:
        raise ScriptError(f"cargo build exited with status {result.returncode}")
    messages = map(json.loads, result.stdout.splitlines())
    return next(Path(message["executable"]) for message in messages if message.get("executable"))


@cache
def get_reference_server(name: str) -> Path:
    """Returns the path of the server binary for `name` (`redis` or `valkey`), which is installed on first use."""
    return Path(run_program(REPOSITORY_ROOT / "scripts/install-reference-server", name, timeout=None).strip())


def get_redis_tool(name: str) -> Path:
    """Returns the path of a program that is distributed with Redis, such as `redis-cli`."""
    return get_reference_server("redis").with_name(name)
