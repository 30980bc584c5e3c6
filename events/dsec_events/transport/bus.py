"""A connection to NATS that survives outages: publish, subscribe, and call until answered."""

import asyncio
import itertools
import logging
import os
import re
import ssl
from collections.abc import Awaitable, Callable
from typing import Self, TypeVar

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from dsec_events.api import wire
from dsec_events.model.errors import Error, InvalidRequest, Unauthorized, Unavailable
from dsec_events.transport.urls import tls_context, without_ca, without_credentials

logger = logging.getLogger(__name__)

T = TypeVar("T")

CONNECT_SECONDS = 5.0
PING_SECONDS = 3
"""With several servers, we leave one that misses three pings, well before a node is lost."""
OUTGOING_BYTES = 32 << 20
"""The size of the send buffer. While the connection is down, anything more is dropped."""
INCOMING_BYTES = 256 << 20
"""The size of each subscription's buffer. Anything more is dropped, and logged."""

_CLOSE_SECONDS = 5.0
"""How long a server has to take what was still unsent at a close."""
_NO_RESPONDERS = "503"
_MAX_AUTH_FAILURES = 6
"""A reload of the server's configuration can refuse a login that is under way, even just after it
has succeeded. This many refusals in a row are final."""


def _is_not_eof_warning(record: logging.LogRecord) -> bool:
    """Filter out a needless warning that nats-py makes asyncio log when a TLS server closes."""
    return not str(record.msg).startswith("returning true from eof_received()")


def _is_auth_failure(error: Exception | str) -> bool:
    return re.search("authorization (violation|failed)", str(error), re.IGNORECASE) is not None


def status_of(message: Msg) -> str | None:
    """The server's status code, if the message is one and not data.

    A stream's message always has a reply subject, so none can pass for a status.
    """
    if message.headers and not (message.data or message.reply):
        return message.headers.get("Status")
    return None


def bounced(message: Msg) -> bool:
    """Whether this is the server's "no responders" reply to what we sent."""
    return status_of(message) == _NO_RESPONDERS


class _Client(Client):
    """nats-py's client, with workarounds for four of its faults."""

    expelled = False
    """Whether the server ended the last connection because of its credentials."""

    async def _process_err(self, err_msg: str) -> None:
        """nats-py closes for good at the first refusal, which may be the server's mistake."""
        if _is_auth_failure(err_msg):
            self.expelled = True
            await self._process_op_err(nats.errors.AuthorizationError())
        else:
            await super()._process_err(err_msg)

    async def _process_connect_init(self) -> None:
        """nats-py starts TLS without telling asyncio's protocol, which then warns at each close."""
        await super()._process_connect_init()
        if writer := getattr(self._transport, "_io_writer", None):
            writer._protocol._over_ssl = writer.get_extra_info("sslcontext") is not None

    async def _process_op_err(self, e: Exception) -> None:
        """nats-py waits for an orderly close before it reconnects, and a dead host gives none."""
        if self.is_connected:
            self.hang_up()
        await super()._process_op_err(e)

    def hang_up(self) -> None:
        if writer := getattr(self._transport, "_io_writer", None):
            writer.transport.abort()

    async def _process_headers(self, headers: bytes) -> dict[str, str] | None:
        """Any sender can write headers, and nats-py stops reading for good at malformed ones.

        We read only those of a status, so the one that the server adds to every call is skipped.
        """
        if not (headers and headers.startswith(b"NATS/1.0 ")):
            return None
        try:
            return await super()._process_headers(headers)
        except (IndexError, ValueError):
            return None


class Bus:
    """A NATS connection. Delivery is at most once, so a caller retries, as `exchange` does."""

    def __init__(self, url: str) -> None:
        self.address = without_credentials(url)
        self.nats = _Client()
        self._inbox = self.nats.new_inbox()
        self._tokens = itertools.count()
        self._waiting: dict[str, asyncio.Future[bytes | None]] = {}
        self._last_error: Exception | None = None
        self._auth_failures = 0
        self._logged_in = False

    @classmethod
    async def connect(
        cls, url: str, *, name: str = "dsec", ca: str | os.PathLike[str] | None = None
    ) -> Self:
        """Connect or raise. The connection then reconnects until it is closed or revoked.

        A `tls://` server is verified against `ca`, else the URL's CA, else `DSEC_CA`, else the
        system's roots.
        """
        bus = cls(url)
        logging.getLogger("asyncio").addFilter(_is_not_eof_warning)
        try:
            await bus.nats.connect(
                without_ca(url).split(","),
                name=name,
                tls=tls_context(url, ca),
                closed_cb=bus._on_closed,
                reconnected_cb=bus._on_reconnected,
                error_cb=bus._on_error,
                connect_timeout=int(CONNECT_SECONDS),
                max_reconnect_attempts=1,
                reconnect_time_wait=0.1,  # type: ignore[arg-type]  # annotated as int; it is not
                ping_interval=PING_SECONDS if "," in without_ca(url) else 10,
                max_outstanding_pings=3,
                pending_size=OUTGOING_BYTES,
            )
        except (nats.errors.Error, OSError, ValueError) as error:
            raise bus._connect_error(bus._last_error or error) from None
        bus._auth_failures, bus._logged_in = 0, True
        bus.nats.options["max_reconnect_attempts"] = -1
        await bus.subscribe(f"{bus._inbox}.*", bus._on_reply)
        return bus

    @property
    def connected(self) -> bool:
        return self.nats.is_connected

    @property
    def clustered(self) -> bool:
        return "cluster" in self.nats._server_info

    async def close(self) -> None:
        self._wake_callers()
        self.nats.options["max_reconnect_attempts"] = 1  # its loop can miss being cancelled
        abort_timer = asyncio.get_running_loop().call_later(_CLOSE_SECONDS, self.nats.hang_up)
        try:
            await self.nats.close()
        except (OSError, RuntimeError) as error:  # it flushes to a socket that may be gone
            logger.debug("closing the connection to %s: %r", self.address, error)
        finally:
            abort_timer.cancel()

    async def subscribe(
        self, subject: str, handler: Callable[[Msg], Awaitable[None]]
    ) -> Subscription:
        """Have `handler` awaited for each message in turn. It must not wait for long."""
        return await self.nats.subscribe(subject, cb=handler, pending_bytes_limit=INCOMING_BYTES)

    async def publish(self, subject: str, data: bytes, reply: str = "") -> None:
        self._check_not_revoked()
        try:
            await self.nats.publish(subject, data, reply)
        except nats.errors.OutboundBufferLimitError:
            logger.debug("dropped a message on %s: the connection is down", subject)
        except nats.errors.ConnectionClosedError:
            raise Unavailable(f"the connection to {self.address} is closed") from None
        except nats.errors.MaxPayloadError:
            raise InvalidRequest(
                f"a message of {len(data)} bytes is over the bus's limit of {self.nats.max_payload}"
            ) from None

    async def exchange(
        self,
        subject: str,
        data: bytes,
        *,
        patience: float,
        resend: float = 2.0,
        backoff: float = 1.0,
    ) -> bytes:
        """Send `data`, and again every `resend` seconds, until any copy is answered.

        That interval is multiplied by `backoff` each time that it passes in silence.
        Raises `Unavailable` after `patience` seconds. The receiver must tolerate repeats.
        """
        loop = asyncio.get_running_loop()
        inbox = f"{self._inbox}.{next(self._tokens)}"
        deadline = loop.time() + patience
        delay = 0.01
        try:
            while (left := deadline - loop.time()) > 0:
                self._check_not_revoked()
                answer: asyncio.Future[bytes | None] = loop.create_future()
                self._waiting[inbox] = answer
                if self.connected or self.nats.is_closed:
                    await self.publish(subject, data, inbox)
                    wait = resend
                else:
                    wait = 0.1  # copies would only pile up in the connection's buffer
                timer = loop.call_later(min(wait, left), _resolve, answer, b"")
                try:
                    reply = await answer
                finally:
                    timer.cancel()
                if reply:
                    return reply
                if reply is None:  # bounced: whoever answers this is not there yet
                    await asyncio.sleep(min(delay, left))
                    delay = min(delay * 2, 0.5)
                elif self.connected:
                    resend *= backoff
        finally:
            self._waiting.pop(inbox, None)
        cause = f"nothing answered {subject}" if self.connected else "the connection was down"
        raise Unavailable(f"{cause} for {patience:g} s at {self.address}. Try `dsec status`.")

    async def call(
        self, subject: str, call: object, kind: type[T], *, patience: float, resend: float = 2.0
    ) -> T:
        """`exchange`, for a call and a reply that have no body."""
        reply = await self.exchange(subject, wire.encode(call), patience=patience, resend=resend)
        return wire.decode_reply(reply, kind)

    def _connect_error(self, cause: Exception) -> Error:
        failure = f"cannot connect to {self.address}"
        if self._auth_failures:
            return Unauthorized(f"{failure}: the URL's credentials are wrong, or were revoked")
        if isinstance(cause, ssl.SSLCertVerificationError):
            return Unavailable(
                f"{failure}: its certificate is not trusted ({cause.verify_message.rstrip('.')}). "
                "Use a host name that the certificate has, and set DSEC_CA to the file of the "
                "authority that signed it."
            )
        if isinstance(cause, ConnectionRefusedError):
            return Unavailable(
                f"{failure}: nothing listens there. Run `dsec up --detach` on that host, or set "
                "DSEC_URL anew."
            )
        return Unavailable(f"{failure}: {str(cause) or type(cause).__name__}")

    def _check_not_revoked(self) -> None:
        if self._auth_failures >= _MAX_AUTH_FAILURES:
            raise Unauthorized(
                f"{self.address} no longer takes this client's credentials: they were revoked, "
                "or their project was removed. Ask for a new URL."
            )

    def _wake_callers(self) -> None:
        for answer in self._waiting.values():
            _resolve(answer, None)

    async def _on_reconnected(self) -> None:
        self._auth_failures, self.nats.expelled = 0, False

    async def _on_closed(self) -> None:
        self._wake_callers()

    async def _on_reply(self, message: Msg) -> None:
        if answer := self._waiting.get(message.subject):
            _resolve(answer, None if bounced(message) else message.data)

    async def _on_error(self, error: Exception) -> None:
        refused = _is_auth_failure(error)
        self._auth_failures += refused
        hung_up = isinstance(error, BrokenPipeError | ConnectionResetError)  # with a refusal unread
        if not self._logged_in and (refused or hung_up):
            self.nats.options["max_reconnect_attempts"] = _MAX_AUTH_FAILURES - 1
        elif self._auth_failures >= _MAX_AUTH_FAILURES:
            self._wake_callers()
            if self.nats.expelled:  # any other may have met a restarted server's old accounts
                self.nats.options["max_reconnect_attempts"] = 1
        repeated = repr(error) == repr(self._last_error)
        self._last_error = error
        if not repeated:
            level = logging.WARNING if self.connected else logging.INFO
            logger.log(level, "the bus at %s: %r", self.address, error)


def _resolve(answer: asyncio.Future[bytes | None], reply: bytes | None) -> None:
    if not answer.done():
        answer.set_result(reply)
