"""The port of `--http`: /metrics for Prometheus, and /healthz and /readyz for probes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager
from typing import Any

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from waypost.model.values import host_and_port
from waypost.serving.storage import CannotRun
from waypost.version import version

Collect = Callable[[], Coroutine[Any, Any, Iterable[Metric]]]
Ready = Callable[[], tuple[bool, str]]
"""Whether it can serve calls, and a line that says more."""


def about(name: str) -> Metric:
    info = GaugeMetricFamily("waypost_info", "Always 1.", labels=["name", "version"])
    info.add_metric([name, version()], 1)
    return info


class _Collected(Collector):
    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics


@asynccontextmanager
async def exposing(
    address: str, collect: Collect, ready: Ready = lambda: (True, "ok")
) -> AsyncIterator[None]:
    """It answers on the event loop, so a stalled daemon fails its probes."""
    from aiohttp import web

    from waypost.web import SERVER_OPTIONS

    async def answer(request: web.BaseRequest) -> web.Response:
        if request.path in ("/healthz", "/readyz"):
            is_well, line = ready() if request.path == "/readyz" else (True, "ok")
            return web.Response(status=200 if is_well else 503, text=f"{line}\n")
        ProcessCollector(registry=(registry := CollectorRegistry()))
        registry.register(_Collected(await collect()))
        render, kind = choose_encoder(request.headers.get("Accept", ""))
        body = await asyncio.to_thread(render, registry)
        (response := web.Response(body=body, headers={"Content-Type": kind})).enable_compression()
        return response

    host, port = host_and_port(address)
    runner = web.ServerRunner(web.Server(answer, **SERVER_OPTIONS), shutdown_timeout=0.1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise CannotRun(f"Cannot serve HTTP on {address}: {error.strerror}.") from None
        yield
    finally:
        await runner.cleanup()
