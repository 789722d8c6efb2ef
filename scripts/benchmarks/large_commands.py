"""Times one large command, and the requests that another client sends meanwhile."""

import socket
import threading
import time
from typing import NamedTuple

from common.process import TIMEOUT_SECONDS, ScriptError
from common.resp_client import encode_command
from common.servers import HOST

ELEMENT_COUNT = 2_000_000
# Called with `i` from 1 to `ELEMENT_COUNT`. `r` is a permutation of about the same range.
POPULATE_SCRIPT = """
    local r = i * 7919 % 2000003
    call('SET', key, value) call('HSET', 'hash', key, value) call('RPUSH', 'list', r) call('XADD', 'stream', i, 'f', r)
    call('SADD', 'set', 'm:' .. i) call('SADD', 'other', 'm:' .. r + 1000000) call('ZADD', 'zset', r, 'm:' .. i)
"""
COMMANDS = [
    "KEYS *7",
    "SMEMBERS set",
    "HGETALL hash",
    "LRANGE list 0 -1",
    "ZRANGE zset 0 -1 WITHSCORES",
    "XRANGE stream - +",
    "SINTERCARD 2 set other",
    "SUNIONSTORE result set other",
    "ZUNIONSTORE result 2 zset other",
    "SORT list STORE result",
    "DUMP hash",
    "SPOP set 1000000",
]
END_MARKER = "end-of-large-reply"
PROBE_INTERVAL_SECONDS = 0.001


class CommandTiming(NamedTuple):
    duration_ms: float
    longest_wait_ms: float


def read_reply(connection: socket.socket) -> None:
    """Discards input up to the echo of `END_MARKER`."""
    buffer, marker, tail = bytearray(1 << 20), f"{END_MARKER}\r\n".encode(), b""
    while not tail.endswith(marker):
        length = connection.recv_into(buffer)
        if length == 0 or (not tail and buffer.startswith(b"-")):
            raise ScriptError(f"the command failed: {bytes(buffer[: min(length, 200)])!r}")
        tail = tail[-len(marker) :] + buffer[max(0, length - len(marker)) : length]


def time_command(port: int, command: str) -> CommandTiming:
    """Runs `command` while a second connection sends one GET per `PROBE_INTERVAL_SECONDS`."""
    waits, is_done = [0.0], threading.Event()

    def send_probes() -> None:
        with socket.create_connection((HOST, port), TIMEOUT_SECONDS) as connection:
            while not is_done.wait(PROBE_INTERVAL_SECONDS):
                sent_at = time.perf_counter()
                connection.sendall(b"GET missing\r\n")
                connection.recv(16)
                waits.append(time.perf_counter() - sent_at)

    probe_thread = threading.Thread(target=send_probes)
    with socket.create_connection((HOST, port), TIMEOUT_SECONDS) as connection:
        probe_thread.start()
        try:
            started_at = time.perf_counter()
            connection.sendall((encode_command(command.split()) + encode_command(["ECHO", END_MARKER])).encode())
            read_reply(connection)
            duration_seconds = time.perf_counter() - started_at
        finally:
            is_done.set()
            probe_thread.join()
    return CommandTiming(1000 * duration_seconds, 1000 * max(waits))
