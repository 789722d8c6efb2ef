"""Error reporting, subprocesses, polling and resource limits."""

import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

TIMEOUT_SECONDS = 60


class ScriptError(Exception):
    """An error that `run_main` reports without a traceback."""


def run_main(main: Callable[[], None]) -> None:
    try:
        main()
    except ScriptError as error:
        sys.exit(f"{Path(sys.argv[0]).name}: {error}")


def run_program(*command: object, stdin: bytes = b"", timeout: float | None = TIMEOUT_SECONDS) -> str:
    """Returns the standard output of `command`. Raises `ScriptError` on a timeout or a non-zero exit status."""
    arguments = [str(argument) for argument in command]
    try:
        result = subprocess.run(arguments, input=stdin, capture_output=True, timeout=timeout, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ScriptError(str(error)) from error
    if result.returncode != 0:
        output = (result.stdout + result.stderr).decode(errors="replace")
        raise ScriptError(f"{' '.join(arguments)} exited with status {result.returncode}:\n{output[-2000:]}")
    return result.stdout.decode(errors="replace")


def wait_until(description: str, condition: Callable[[], bool]) -> None:
    """Polls `condition`. In the timeout error, `description` follows the words "waiting until"."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise ScriptError(f"timed out after {TIMEOUT_SECONDS} s waiting until {description}")
        time.sleep(0.01)


def raise_open_file_limit() -> int:
    """Raises the soft RLIMIT_NOFILE to the hard limit, and returns that limit."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    return hard_limit
