"""Sends single commands to a server with redis-py, each on a new connection."""

from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from common.servers import HOST, Server

CLIENT_OPTIONS: dict[str, Any] = {
    "protocol": 2,
    "socket_timeout": 2,
    "decode_responses": True,
    # With retries, a writer could not determine which attempt was acknowledged.
    "retry": Retry(NoBackoff(), 0),
}


def execute_command(server: Server, *command: str | int, password: str | None = None) -> Any:
    with redis.Redis(HOST, server.port, password=password, **CLIENT_OPTIONS) as client:
        return client.execute_command(*command)


def get_replication_info(server: Server, password: str | None = None) -> Any:
    return execute_command(server, "INFO", "replication", password=password)


def is_replica_of(replica: Server, primary: Server, password: str | None = None) -> bool:
    """Returns True if both servers report that the replication link is up."""
    try:
        replica_info, primary_info = get_replication_info(replica, password), get_replication_info(primary, password)
    except redis.ConnectionError:
        # Sentinel closes all client connections of a server when it changes that server's role.
        return False
    is_link_up = (replica_info.get("master_port"), replica_info.get("master_link_status")) == (primary.port, "up")
    return is_link_up and f"'port': {replica.port}, 'state': 'online'" in str(primary_info)
