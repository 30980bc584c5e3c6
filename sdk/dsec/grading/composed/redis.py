"""Asks a copy's Redis whether anything has been overwritten in it since its start."""

import re

from dsec._transport.node_client import NodeClient
from dsec.process import launch

PORT = 6379
_ASK = ("redis-cli", "info", "commandstats")
_SECONDS = 5.0
_COMMAND = re.compile(r"^cmdstat_([^:|]+)", re.MULTILINE)
_KEEP_THE_DATA = """
    auth client command echo hello info ping psubscribe quit script select subscribe
    dbsize exists get hget hgetall keys llen lrange mget scan smembers ttl type
    hexists hlen scard sismember time xlen zcard zrange zscore hsetnx msetnx setnx
""".split()  # noqa: SIM905
"""What clients commonly send as they start. The last three only add what is missing."""


async def was_only_read(node: NodeClient) -> bool:
    """False also if the service is no Redis, or does not say, as one with a password."""
    result = await (await launch(node, _ASK, {"timeout": _SECONDS})).wait()
    return only_reads(result.text)


def only_reads(statistics: str) -> bool:
    commands = {*_COMMAND.findall(statistics)}
    return statistics.startswith("# Commandstats") and commands <= {*_KEEP_THE_DATA}
