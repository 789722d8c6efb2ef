"""A minimal asyncio RESP2 client, for scripts that open thousands of connections or reset them."""

import asyncio
import socket
import struct
from collections.abc import Sequence
from typing import Any

from common.process import TIMEOUT_SECONDS, ScriptError
from common.servers import HOST

Command = Sequence[object]


def encode_command(command: Command) -> str:
    return f"*{len(command)}\r\n" + "".join(f"${len(argument)}\r\n{argument}\r\n" for argument in map(str, command))


class Connection:
    """Arguments and replies must be ASCII. An error reply raises `ScriptError`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    @staticmethod
    async def open(port: int) -> "Connection":
        return Connection(*await asyncio.open_connection(HOST, port))

    def send_commands(self, commands: Sequence[Command]) -> None:
        self.writer.write("".join(map(encode_command, commands)).encode())

    async def read_reply(self) -> Any:
        line = (await self.reader.readuntil(b"\r\n")).decode()
        match line[0], line[1:-2]:
            case "+", text:
                return text
            case ":", number:
                return int(number)
            case (("$" | "*"), "-1"):
                return None
            case "$", length:
                return (await self.reader.readexactly(int(length) + 2))[:-2].decode()
            case "*", count:
                return [await self.read_reply() for _ in range(int(count))]
        raise ScriptError(f"unexpected reply {line!r}")

    async def call_pipeline(self, commands: Sequence[Command]) -> list[Any]:
        self.send_commands(commands)
        async with asyncio.timeout(TIMEOUT_SECONDS):
            return [await self.read_reply() for _ in commands]

    async def call(self, *command: object) -> Any:
        return (await self.call_pipeline([command]))[0]

    async def get_info(self) -> dict[str, str]:
        return dict(line.split(":", 1) for line in (await self.call("INFO")).splitlines() if ":" in line)

    def close(self) -> None:
        self.writer.close()

    def abort(self) -> None:
        """Closes the connection with a TCP reset."""
        if not self.writer.is_closing():
            self.writer.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
            )
        self.writer.transport.abort()
