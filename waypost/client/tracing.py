"""OpenTelemetry's spans, and W3C trace context in message headers.

All of it is off until the program has set a tracer provider, and so has imported OpenTelemetry.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import lru_cache
from typing import Any

from waypost.client.message import Message, Outbound
from waypost.model.errors import MQError
from waypost.model.messages import TRACE_HEADERS
from waypost.version import version
from waypost.wire.messages import pack_options, unpack_options, unpack_properties


def _tracer() -> Any:
    api = sys.modules.get("opentelemetry.trace")
    provider = api.get_tracer_provider() if api else None
    if not api or isinstance(provider, api.ProxyTracerProvider | api.NoOpTracerProvider):
        return None
    return _tracer_of(provider)


@lru_cache(maxsize=1)
def _tracer_of(provider: Any) -> Any:
    return provider.get_tracer("waypost", version())


def _propagator() -> Any:
    """W3C's, whatever the program's own is. Baggage would follow a message to other owners."""
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator()


def _attributes(operation: str, destination: str) -> dict[str, object]:
    return {
        "messaging.system": "waypost",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": destination,
    }


class Sending:
    """One call's span. Without tracing it has none, and changes nothing."""

    def __init__(self, span: Any = None) -> None:
        self._span, self._headers = span, dict[str, str]()
        if span:
            _propagator().inject(self._headers)
        self._with_headers = lru_cache(maxsize=16)(self._add_headers)

    def traced(self, outbound: Callable[..., Outbound]) -> Callable[..., Outbound]:
        """Makes `outbound` also put this span's context in each message."""

        def with_context(item: object, *options: Any) -> Outbound:
            body, packed = outbound(item, *options)
            return body, self._with_headers(packed, bool(getattr(item, "_system", b"")))

        return with_context if self._headers else outbound

    def sent(self, result: str | int) -> None:
        """Takes a message's id, or a batch's count."""
        if self._span:
            key = "message.id" if isinstance(result, str) else "batch.message_count"
            self._span.set_attribute(f"messaging.{key}", result)

    def _add_headers(self, packed: bytes, was_received: bool) -> bytes:
        """A context that the program put there itself stays, and full headers stay as they are."""
        own = unpack_properties(packed).headers
        if was_received or TRACE_HEADERS[0] not in own:
            others = {key: text for key, text in own.items() if key not in TRACE_HEADERS}
            with suppress(MQError):
                return pack_options(unpack_options(packed) | {"headers": others | self._headers})
        return packed


_UNTRACED = nullcontext(Sending())


def sending(destination: str) -> AbstractContextManager[Sending]:
    return _send_span(tracer, destination) if (tracer := _tracer()) else _UNTRACED


@contextmanager
def _send_span(tracer: Any, destination: str) -> Iterator[Sending]:
    from opentelemetry.trace import SpanKind

    name, attributes = f"send {destination}", _attributes("send", destination)
    with tracer.start_as_current_span(name, kind=SpanKind.PRODUCER, attributes=attributes) as span:
        try:
            yield Sending(span)
        except Exception as error:
            kind = error.status.name if isinstance(error, MQError) else type(error).__name__
            span.set_attribute("error.type", kind)
            raise


class Processing:
    """A consumer's spans: one for each message, for as long as the loop's body has it."""

    def __init__(self, tracer: Any, destination: str) -> None:
        self._tracer, self._destination = tracer, destination
        self._span: Any = None
        self._ours: Any = None
        self._theirs: Any = None

    @classmethod
    def of(cls, destination: str) -> "Processing | None":
        return cls(tracer, destination) if (tracer := _tracer()) else None

    def move_on(self, message: Message | None) -> None:
        """On the loop's own thread or task, where the new span becomes the current one."""
        from opentelemetry import context, trace

        self.end(failed=False)
        if context.get_current() is self._ours:
            context.attach(self._theirs)
        if not message:
            return
        self._theirs, ambient = context.get_current(), trace.get_current_span().get_span_context()
        parent = _propagator().extract(message.headers, self._theirs)
        origin = trace.get_current_span(parent).get_span_context()
        self._span = self._tracer.start_span(
            f"process {self._destination}",
            parent,
            trace.SpanKind.CONSUMER,
            _attributes("process", self._destination) | {"messaging.message.id": message.id},
            [trace.Link(each) for each in (origin, ambient) if each.is_valid and origin != ambient],
        )
        self._ours = trace.set_span_in_context(self._span, self._theirs)
        context.attach(self._ours)

    def end(self, failed: bool) -> None:
        """On any thread."""
        from opentelemetry.trace import StatusCode

        span, self._span = self._span, None
        if span:
            if failed:
                span.set_status(StatusCode.ERROR)
                span.set_attribute("error.type", "_OTHER")
            span.end()
