"""Delivers secrets from a create call to the nodes, bypassing the log.

They are only ever in memory here. If this process dies, the client's retry brings them again.
Those of a request with `recover` stay until it ends, for the nodes that may take it over.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from dsec_events.api import node_calls, subjects, wire
from dsec_events.model.errors import Conflict, Error, Unavailable
from dsec_events.model.events import Event, Started
from dsec_events.model.lifecycle import Phase
from dsec_events.model.state import Request
from dsec_services.runtime.service import Incoming, Outputs, Send

RESEND_SECONDS = 0.5
PATIENCE_SECONDS = 90.0

Key = tuple[str, str]


@dataclass(slots=True)
class _Pending:
    secrets: dict[str, str] = field(repr=False)
    token: str = field(default_factory=wire.new_id)
    """Tells this delivery's acks from those of an earlier one with the same id."""
    acked_nodes: set[str] = field(default_factory=set)
    first_sent_at: float | None = None
    due_at: float = 0.0
    refusal: Error | None = None


class SecretDelivery:
    ACKS = "receipts.>"

    def __init__(self) -> None:
        self._pending: dict[Key, _Pending] = {}
        self._in_flight: dict[str, Key] = {}
        self._kept: dict[Key, dict[str, str]] = {}

    def __contains__(self, key: Key) -> bool:
        return key in self._pending

    def hold(self, key: Key, secrets: dict[str, str]) -> None:
        self._pending.setdefault(key, _Pending(secrets))

    def check_same(self, key: Key, secrets: dict[str, str]) -> None:
        if key in self._pending and self._pending[key].secrets != secrets:
            raise Conflict(f"the id {key[1]} was used with other secrets. Choose another.")

    def drop(self, key: Key) -> Error | None:
        """Forget a request's secrets. If they did not arrive, say why."""
        if (delivery := self._pending.pop(key, None)) is None:
            return None
        self._in_flight.pop(delivery.token, None)
        return delivery.refusal

    def follow_recovery(self, request: Request, event: Event) -> None:
        """Deliver a recovered sandbox's secrets again once it has started, if they are here."""
        key = (request.project, request.id)
        if request.ended_at is not None:
            self._kept.pop(key, None)
        elif isinstance(event, Started) and key in self._kept:
            self.drop(key)
            self.hold(key, self._kept[key])

    def in_flight(self) -> list[Key]:
        return list(self._in_flight.values())

    def deliver(self, request: Request, now: float) -> Outputs | None:
        """The messages that are due for a running request, or `None` once delivery is over."""
        key = (request.project, request.id)
        delivery = self._pending[key]
        if delivery.refusal is not None:
            return None
        lacking: defaultdict[str, list[str]] = defaultdict(list)
        for each in request.sandboxes:
            runs = each.phase in (Phase.RUNNING, Phase.PAUSED)
            if runs and each.node and each.node not in delivery.acked_nodes:
                lacking[each.node].append(each.id)
        if not lacking:
            if request.spec.recover and delivery.acked_nodes and request.ended_at is None:
                self._kept[key] = delivery.secrets
            return None
        if delivery.first_sent_at is None:
            delivery.first_sent_at = now
            self._in_flight[delivery.token] = key
        if now - delivery.first_sent_at > PATIENCE_SECONDS:
            delivery.refusal = Unavailable(
                f"node {min(lacking)} did not take the secrets of {request.id} in "
                f"{PATIENCE_SECONDS:g} s. Create it again with that id, or stop it."
            )
            return None
        if now < delivery.due_at:
            return ()
        delivery.due_at = now + RESEND_SECONDS
        return [
            Send(
                subjects.served(subjects.node_call(node, node_calls.Entrust.verb), request.project),
                node_calls.Entrust(sandboxes=tuple(ids), secrets=delivery.secrets),
                reply=f"receipts.{delivery.token}.{node}",
            )
            for node, ids in lacking.items()
        ]

    def receive_ack(self, ack: Incoming) -> Key | None:
        """Record a node's ack, and return its request's key. A bounce has an empty head."""
        _, token, node = ack.subject.split(".", 2)
        if not ack.head or (key := self._in_flight.get(token)) is None:
            return None
        try:
            wire.decode_reply(ack.head, node_calls.Done)
        except Error as refusal:
            self._pending[key].refusal = refusal
        else:
            self._pending[key].acked_nodes.add(node)
        return key
