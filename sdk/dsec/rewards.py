"""Implements `record_reward`, whose metadata reaches the log with the sandbox's secrets masked."""

import asyncio
import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from dsec._transport import paging
from dsec._transport.connection import Connection
from dsec._transport.node_client import NodeClient
from dsec.arguments import encode_call
from dsec.late_secrets import late_mask
from dsec_events.api import node_calls, subjects, wire
from dsec_events.api.control_calls import History
from dsec_events.api.grades import check_reward_size
from dsec_events.masking.masks import Mask
from dsec_events.masking.notes import mask_note, without_text
from dsec_events.model.errors import Error, InvalidRequest, NotFound

logger = logging.getLogger(__name__)

NODE_SECONDS = 10.0
"""How long a reward waits for the sandbox's node to mask its metadata."""


async def record(
    connection: Connection,
    node: NodeClient,
    value: float,
    grader: str,
    metadata: Mapping[str, Any] | None,
    step: int | None,
    secrets: Mapping[str, str] | None,
) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise InvalidRequest(f"a reward must be a finite number, not {value}")
    details = None if metadata is None else dict(metadata)
    request = {"id": node.sandbox, "grader": grader, "reward": value, "metadata": details}
    request |= {} if step is None else {"step": step}
    if details:
        check_reward_size(len(encoded := encode_call(request)))
        plain = msgspec.json.decode(encoded)["metadata"]
        request |= {"metadata": await _masked(connection, node, plain, secrets), "masked": True}
    try:
        await connection.call(subjects.REWARD, request, dict)
    except NotFound:  # it ended so long ago that only its history knows it
        serial = (await _events(connection, node.sandbox)).serial
        await connection.call(subjects.REWARD, request | {"serial": serial}, dict)


async def _masked(
    connection: Connection, node: NodeClient, metadata: object, secrets: Mapping[str, str] | None
) -> object:
    sent = mask_note(Mask(secrets), metadata) if secrets else metadata
    # The sandbox may have ended, or its node may be away or of an older release.
    with suppress(Error, TimeoutError):
        async with asyncio.timeout(NODE_SECONDS):
            call = node_calls.MaskJson(sandbox=node.sandbox)
            answer, _ = await node.call(call, node_calls.MaskedJson, wire.encode(sent))
        return sent if answer.data is None else answer.data
    history = await _events(connection, node.sandbox)
    if mask := await late_mask(connection, node, history, secrets):
        return mask_note(mask, metadata)
    if (kept := without_text(metadata)) != metadata:
        logger.warning(
            "the text in the metadata of a reward for sandbox %s is withheld, as dsec no longer "
            "has its secrets to mask. Give `record_reward` their values as `secrets`.",
            node.sandbox,
        )
    return kept


async def _events(connection: Connection, id: str) -> History:
    return await connection.call(subjects.HISTORY, paging.events_only(id), History)
