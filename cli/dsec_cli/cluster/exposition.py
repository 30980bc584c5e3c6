"""Metrics in Prometheus's format, over HTTP: a process's own, and a home's gathered together."""

import asyncio
import inspect
import itertools
import logging
import os
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus

import h11
from prometheus_client import Metric as Family
from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.parser import text_string_to_metric_families

from dsec_events import metrics
from dsec_events.errors import Error
from dsec_events.instruments import (
    BUCKETS,
    Counter,
    Gauge,
    Histogram,
    Labels,
    Metric,
    Reader,
    Readings,
)

logger = logging.getLogger(__name__)

PATH = "/metrics"
MAX_REQUEST_BYTES = 16 << 10
READER_SECONDS = 1.0
"""How long a gauge may wait for the bus, before it is left out."""
FETCH_SECONDS = 3.0
"""How long the supervisor waits for one process."""

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_EDGES = [*(str(float(edge)) for edge in BUCKETS), "+Inf"]


@dataclass
class _Page:
    families: Iterable[Family]

    def collect(self) -> Iterable[Family]:
        return self.families


async def own(process: str) -> list[Family]:
    """What this process has counted, and what it uses."""
    families = await asyncio.gather(*map(_family, metrics.ALL))
    return _labelled([each for each in families if each.samples], process) + usage(process)


def usage(process: str, pid: int | None = None) -> list[Family]:
    collector = ProcessCollector(pid=lambda: pid or os.getpid(), registry=None)
    return _labelled(list(collector.collect()), process)


async def fetch(host: str, port: int) -> list[Family] | None:
    """The metrics of another process of ours, if it answers."""
    try:
        async with asyncio.timeout(FETCH_SECONDS):
            reader, writer = await asyncio.open_connection(host, port)
            try:
                writer.write(f"GET {PATH} HTTP/1.0\r\n\r\n".encode())
                head, _, body = (await reader.read()).partition(b"\r\n\r\n")
            finally:
                writer.close()
        if head.startswith(b"HTTP/1.1 200 "):
            return list(text_string_to_metric_families(body.decode()))
    except (OSError, ValueError) as error:
        logger.debug("no metrics from port %d: %r", port, error)
    return None


def render(families: Iterable[Family]) -> bytes:
    """The format wants all of a metric's samples together, whichever process they are from."""
    merged: dict[str, Family] = {}
    for family in families:
        if (first := merged.setdefault(family.name, family)) is not family:
            first.samples += family.samples
    return generate_latest(_Page(merged.values()))


async def respond(
    reader: asyncio.StreamReader, collect: Callable[[], Awaitable[list[Family]]]
) -> bytes:
    """Read one request, and return the whole of its response."""
    connection = h11.Connection(h11.SERVER, MAX_REQUEST_BYTES)
    request: object = None
    with suppress(h11.RemoteProtocolError):
        while (request := connection.next_event()) is h11.NEED_DATA:
            connection.receive_data(await reader.read(MAX_REQUEST_BYTES))
    if isinstance(request, h11.ConnectionClosed):  # somebody tried whether the port is open
        return b""
    body = f"only GET {PATH} is served here\n".encode()
    if not isinstance(request, h11.Request):
        status = HTTPStatus.BAD_REQUEST
    elif request.method != b"GET":
        status = HTTPStatus.METHOD_NOT_ALLOWED
    elif request.target.partition(b"?")[0] != PATH.encode():
        status = HTTPStatus.NOT_FOUND
    else:
        status, body = HTTPStatus.OK, render(await collect())
    headers = [
        ("Allow", "GET"),
        ("Connection", "close"),
        ("Content-Length", str(len(body))),
        ("Content-Type", _CONTENT_TYPE),
    ]
    head = h11.Response(status_code=status, reason=status.phrase, headers=headers)
    return connection.send(head) + body


async def _family(metric: Metric) -> Family:
    if isinstance(metric, Histogram):
        histogram = HistogramMetricFamily(metric.name, metric.help, labels=metric.labels)
        for labels, durations in metric.series.items():
            buckets = list(zip(_EDGES, itertools.accumulate(durations.counts), strict=True))
            histogram.add_metric(labels, buckets, durations.seconds)
        return histogram
    assert isinstance(metric, Counter | Gauge)
    values = defaultdict[Labels, float](float, {k: v.value for k, v in metric.series.items()})
    if isinstance(metric, Gauge):
        for readings in await asyncio.gather(*map(_read, metric.readers)):
            for labels, value in readings.items():
                values[labels] += value
    make = GaugeMetricFamily if isinstance(metric, Gauge) else CounterMetricFamily
    family = make(metric.name, metric.help, labels=metric.labels)
    for labels, value in values.items():
        family.add_metric(labels, value)
    return family


async def _read(reader: Reader) -> Readings:
    try:
        readings = reader()
        if inspect.isawaitable(readings):
            return await asyncio.wait_for(readings, READER_SECONDS)
    except (Error, TimeoutError):  # the other metrics are most wanted when the bus is down
        return {}
    return readings


def _labelled(families: list[Family], process: str) -> list[Family]:
    for family in families:
        for sample in family.samples:
            sample.labels["process"] = process
    return families
