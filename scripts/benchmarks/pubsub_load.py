"""Generates load with publishers and subscribers on one channel, which memtier_benchmark does not support."""

import socket
import struct
import time
from contextlib import ExitStack

from common.process import TIMEOUT_SECONDS, ScriptError
from common.servers import HOST, Server

CHANNEL = b"news"


def encode_array(*elements: bytes) -> bytes:
    return b"*%d\r\n" % len(elements) + b"".join(b"$%d\r\n%s\r\n" % (len(element), element) for element in elements)


def receive_expected(connection: socket.socket, expected: bytes) -> None:
    if (received := connection.recv(len(expected), socket.MSG_WAITALL)) != expected:
        raise ScriptError(f"expected {expected!r:.200} on a pub/sub connection, got {received!r:.200}")


class PubSubLoad(ExitStack):
    """A context manager that closes the publisher and subscriber connections on exit."""

    def __init__(self, server: Server, publisher_count: int, subscriber_count: int) -> None:
        super().__init__()
        self.publishers = [self.open_connection(server) for _ in range(publisher_count)]
        self.subscribers = [self.open_connection(server) for _ in range(subscriber_count)]
        for subscriber in self.subscribers:
            subscriber.sendall(encode_array(b"SUBSCRIBE", CHANNEL))
            receive_expected(subscriber, b"*3" + encode_array(b"subscribe", CHANNEL)[2:] + b":1\r\n")

    def open_connection(self, server: Server) -> socket.socket:
        connection = self.enter_context(socket.create_connection((HOST, server.port)))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # `settimeout` would make the socket non-blocking, and MSG_WAITALL would then have no effect.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", TIMEOUT_SECONDS, 0))
        return connection

    def publish_batches(self, message: bytes, pipeline_depth: int, seconds: int) -> list[float]:
        """Sends batches of `pipeline_depth` messages per publisher, and returns the duration of each batch in seconds.

        A batch ends when every subscriber has read all of it, so a server cannot improve its result by buffering.
        """
        commands = encode_array(b"PUBLISH", CHANNEL, message) * pipeline_depth
        expected_replies = b":%d\r\n" % len(self.subscribers) * pipeline_depth
        expected_messages = encode_array(b"message", CHANNEL, message) * pipeline_depth * len(self.publishers)
        durations: list[float] = []
        end_time = time.perf_counter() + seconds
        while (start_time := time.perf_counter()) < end_time or len(durations) < 2:
            for publisher in self.publishers:
                publisher.sendall(commands)
            for publisher in self.publishers:
                receive_expected(publisher, expected_replies)
            for subscriber in self.subscribers:
                receive_expected(subscriber, expected_messages)
            durations.append(time.perf_counter() - start_time)
        return durations
