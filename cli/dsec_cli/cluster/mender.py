"""Mends what nats-server gets wrong about accounts that change while it runs.

Each of these faults silences some calls for good, and none shows in the server's health:

- One drops a peer's subscription in an account that it does not know, and never asks again. That
  is a node's that joined while it was away; on 2.9 also any, for a moment of each reload.
- On 2.9, a call that crosses accounts during a reload may cost an account all of its replies.
- On 2.9, one that has been reloaded does not tell a peer that connects where replies go. One
  more reload would, but could meet the election that follows and hide the new leader.
"""

import asyncio
import logging
import re
from collections.abc import Iterator
from contextlib import AsyncExitStack

from nats.aio.msg import Msg

from dsec_cli.cluster import logs, server
from dsec_cli.cluster.child import Child
from dsec_cli.cluster.config import PLATFORM, Config
from dsec_cli.cluster.home import Home
from dsec_events import subjects, wire
from dsec_events.bus import Bus
from dsec_events.errors import Unavailable
from dsec_events.orders import HEARTBEAT_SECONDS
from dsec_events.projects import Roll

logger = logging.getLogger(__name__)

ECHO_SECONDS = 2 * HEARTBEAT_SECONDS
MAX_RELOADS_FOR_NODES = 3
"""In a row. A node that stays silent is still joining."""

_DROPPED = re.compile(rb'Unknown account "([^"]+)" for remote subject "([^"]+)"')
_LASTING = re.compile(rb"(api|scoped|log|nodes|roles|gate|_R_|\$NRG)\..*|_INBOX\.[^.]+\.\*")
"""Subjects that nobody subscribes to a second time, as a reader of a stream does with its own."""


class Mender:
    """It learns what happened from the server's log."""

    def __init__(self, home: Home, nats_server: Child) -> None:
        self._log = home.log("nats")
        self._server = nats_server
        self._logged = logs.size(self._log)
        self._old = server.version() < (2, 10)
        self._unheard: set[str] = set()  # accounts in which the server has dropped a subscription
        self._reloaded = self._unchecked = False
        self._reloads_in_a_row = 0

    async def look(self, config: Config, enforced: Roll) -> None:
        news, self._logged = logs.servers_news(self._log, self._logged)
        _, started, news = news.rpartition(b"Starting nats-server")
        if started:
            self._forget()
        self._unheard.update(_accounts_cut_off(news))
        reloading = self._old and b"Reloaded server configuration" in news
        self._reloaded |= reloading
        self._unchecked |= reloading
        known = {PLATFORM, "$SYS", *map(server.node_account_name, enforced.nodes)}
        if missed := self._unheard & known:
            await self._restart(f"it dropped a subscription in the account {min(missed)}")
        elif self._reloaded and b"Route connection created" in news:
            await self._restart("it is of version 2.9, and a peer has connected since a reload")
        elif self._unchecked and not reloading:
            await self._check_replies(config, enforced)

    async def _restart(self, why: str) -> None:
        logger.warning("restarting nats, as %s", why)
        self._forget()
        await self._server.restart()
        self._logged = logs.size(self._log)

    def _forget(self) -> None:
        self._unheard.clear()
        self._reloaded = self._unchecked = False

    async def _check_replies(self, config: Config, enforced: Roll) -> None:
        whole = await self._replies_come(config, enforced)
        self._unchecked = False
        self._reloads_in_a_row = 0 if whole else self._reloads_in_a_row + 1
        if not whole:
            logger.warning("reloading nats again, as the last reload cost it replies")
            self._server.hang_up()

    async def _replies_come(self, config: Config, enforced: Roll) -> bool:
        """From the platform's account and from each node's, through this server."""
        assert config.here is not None
        here = [config.here]
        project_url = config.url(subjects.DEFAULT_PROJECT, config.secrets.project_password, here)
        nodes = enforced.nodes if self._reloads_in_a_row < MAX_RELOADS_FOR_NODES else ()
        async with AsyncExitStack() as stack:
            platform = await Bus.connect(config.platform_url_at(here), name="mender")
            stack.push_async_callback(platform.close)
            project = await Bus.connect(project_url, name="mender")
            stack.push_async_callback(project.close)
            answers = (_node_answers(platform, node) for node in nodes)
            return all(await asyncio.gather(_echoes(platform, project), *answers))


def _accounts_cut_off(news: bytes) -> Iterator[str]:
    """Only the platform's inboxes hear from other servers: the others' replies are imported."""
    for name, subject in _DROPPED.findall(news):
        account = name.decode(errors="replace")
        if _LASTING.fullmatch(subject) and (account == PLATFORM or b"_INBOX" not in subject):
            yield account


async def _echoes(platform: Bus, project: Bus) -> bool:
    async def echo(message: Msg) -> None:
        await platform.publish(message.reply, message.data)

    call = subjects.node_call(wire.new_id(), "echo")  # of a node that there is not
    await platform.subscribe(subjects.served(call), echo)
    return await _is_answered(project, subjects.public(call))


async def _node_answers(platform: Bus, node: str) -> bool:
    """Its refusal of the call will do. One that sends no heartbeat either is not connected."""
    beats = await platform.nats.subscribe(subjects.heartbeat(node))
    subject = subjects.served(subjects.node_call(node, "echo"), subjects.DEFAULT_PROJECT)
    return await _is_answered(platform, subject) or not beats.pending_msgs


async def _is_answered(bus: Bus, subject: str) -> bool:
    try:
        await bus.exchange(subject, b"{}", patience=ECHO_SECONDS, resend=ECHO_SECONDS / 10)
    except Unavailable:
        return False
    return True
