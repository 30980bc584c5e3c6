"""The operator's file: named services, exceptions, and the resolvers to ask."""

import codecs
import logging
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Network, ip_address
from pathlib import Path
from typing import TypeVar

from dsec_events.network import BUS_FILE, BUS_SERVICE, Rule, check_service, parse_rule

logger = logging.getLogger(__name__)

T = TypeVar("T")

FORMAT = 1
MAX_BYTES = 1 << 20
_KEYS = ("version", "allow", "deny", "dns", "services")


@dataclass(frozen=True)
class Charter:
    services: Mapping[str, tuple[Rule, ...]] = field(default_factory=dict)
    allow: tuple[Rule, ...] = ()
    """Addresses that a policy may reach although they are normally excluded."""
    deny: tuple[Rule, ...] = ()
    """What no policy may reach."""
    dns: tuple[str, ...] = ()
    """Without any, names are looked up as by any program on the node."""


_CLOSED = Charter(deny=(Rule(IPv4Network("0.0.0.0/0")),))


class CharterFile:
    """While it is faulty, its last good content stands. If it had none, nothing is allowed."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.charter = _CLOSED if path else Charter()
        self.fault: str | None = None
        self._content: bytes | None = None

    def bus(self) -> tuple[str, int]:
        """Where the cluster's server listens now. Raises `OSError` if that is not known."""
        if self.path is None:
            raise FileNotFoundError(BUS_FILE)
        host, _, port = (self.path.parent / BUS_FILE).read_text().rpartition(":")
        return host, int(port)

    def refresh(self) -> bool:
        """Read the file again, and say whether the charter has changed."""
        if self.path is None:
            return False
        before, fault = self.charter, self.fault
        try:
            if (content := _read(self.path)) != self._content:
                self._content = content
                self.charter, self.fault = parse(content), None
        except OSError as error:
            self._content, self.fault = None, f"cannot read {self.path}: {error.strerror}"
        except ValueError as error:
            self.fault = f"{self.path}: {error}"
        if self.fault not in (None, fault):
            logger.error("no sandbox gets a new network until this is mended: %s", self.fault)
        return self.charter != before


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        return b""


def parse(content: bytes) -> Charter:
    """Raises a `ValueError` that names the line."""
    text = _decode(content)
    document = tomllib.loads(text)

    def fault(word: str, problem: object) -> ValueError:
        # tomllib keeps no positions, so this is the first line that has the word outside a comment.
        found = re.search(rf"^[^#\n]*(?<![\w.-]){re.escape(word)}(?![\w.-])", text, re.MULTILINE)
        line = text.count("\n", 0, found.start()) + 1 if found else None
        return ValueError(f"{problem} (at line {line})" if line else str(problem))

    def read(word: str, reader: Callable[[str], T]) -> T:
        try:
            return reader(word)
        except ValueError as error:
            raise fault(word, error) from None

    def each(table: Mapping[str, object], key: str, reader: Callable[[str], T]) -> tuple[T, ...]:
        words = table.get(key, [])
        if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
            raise fault(key, f"{key} must be a list of strings")
        return tuple(read(word, reader) for word in words)

    if (version := document.get("version", FORMAT)) != FORMAT:
        raise fault("version", f"this dsec reads version {FORMAT}, not {version!r}")
    for key in document:
        if key not in _KEYS:
            raise fault(key, f"unknown key {key!r}; the keys are {', '.join(_KEYS)}")
    if not isinstance(services := document.get("services", {}), dict):
        raise fault("services", "services must be a table: put them under [services]")
    for name in services:
        read(name, check_service)
        if name == BUS_SERVICE:
            raise fault(name, f"the service {name} is built in; choose another name")
        if name in _KEYS:  # or a `deny` that was added at the end would quietly deny nothing
            raise fault(name, f"{name} is no name for a service; move it above [services]")
    return Charter(
        services={name: each(services, name, parse_rule) for name in services},
        allow=each(document, "allow", _exception),
        deny=each(document, "deny", parse_rule),
        dns=each(document, "dns", lambda word: str(ip_address(word))),
    )


def _decode(content: bytes) -> str:
    if len(content) > MAX_BYTES:
        raise ValueError(f"the file is over the limit of {MAX_BYTES:,} bytes")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return re.sub(r"\r\n?", "\n", content.decode("utf-16" if wide else "utf-8-sig"))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"save the file as UTF-8 (at line {line})") from None


def _exception(word: str) -> Rule:
    if isinstance((rule := parse_rule(word)).target, str):
        raise ValueError(f"allow takes addresses, and {word!r} is a name")
    return rule
