"""A gRPC server with health, reflection and tunnels."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakSet

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from waypost.model import limits
from waypost.model.errors import MQError
from waypost.serving.authenticator import Authenticator
from waypost.serving.calls import Call, Context, Dispatcher, Router
from waypost.serving.credentials import ServerCredentials
from waypost.serving.inner import InnerSocket
from waypost.serving.proxy import Proxy
from waypost.serving.storage import CannotRun
from waypost.serving.trust import Trust
from waypost.tunnel.tunnel import Tunnel
from waypost.v1.tunnel_pb2 import TunnelFrame
from waypost.wire.channels import SERVER_OPTIONS
from waypost.wire.errors import DETAILS, to_status

if TYPE_CHECKING:
    from waypost.serving.tokens import Tokens

log = logging.getLogger("waypost")


@dataclass(frozen=True)
class Endpoint:
    """A daemon's addresses, its own certificate, and how it authenticates callers."""

    listen: str
    advertise: str
    credentials: ServerCredentials
    data: Path
    """Its data folder."""
    tokens: "Tokens | None" = None
    http: str = ""
    """Where it serves metrics and its health."""
    compression: bool = True
    takes_anonymous: bool = True


@asynccontextmanager
async def serving(
    endpoint: Endpoint,
    services: Mapping[str, object],
    trust: Trust,
    router: Router | None = None,
    is_open: bool = True,
    http: Callable[[Dispatcher, socket.socket, str], Coroutine[Any, Any, None]] | None = None,
) -> AsyncIterator[Dispatcher]:
    """Serves these servicers, each under its service's name."""
    inner = InnerSocket(endpoint.data)
    serve_http = (lambda connection, peer: http(dispatcher, connection, peer)) if http else None
    proxy = Proxy(endpoint.credentials, inner, trust, serve_http)
    certificate_of = proxy.certificate_of if endpoint.credentials else None
    authenticator = Authenticator(certificate_of, endpoint.tokens, trust, endpoint.takes_anonymous)
    dispatcher: Dispatcher = Dispatcher(authenticator, router, proxy.address_of)
    if is_open:
        dispatcher.is_open.set()
    guards = [] if endpoint.takes_anonymous else [_GuardedReflection(authenticator)]
    handlers = _GrpcHandlers(dispatcher)
    server = grpc.aio.server(handlers=[handlers], interceptors=guards, options=SERVER_OPTIONS)
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    services = {**services, "TunnelService": _Tunnels(dispatcher, endpoint.compression)}
    names = [f"waypost.v1.{name}" for name in services]
    for name, servicer in zip(names, services.values(), strict=True):
        dispatcher.add(name, servicer)
        await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection(
        [*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    async with AsyncExitStack() as stack:
        if endpoint.tokens:
            await stack.enter_async_context(endpoint.tokens.in_use())
        address = stack.enter_context(inner.prepared())
        try:
            server.add_insecure_port(address)
            await server.start()
            stack.push_async_callback(handlers.end_calls)
            # Streams never end by themselves, and every client can resume, so the grace is short.
            stack.push_async_callback(server.stop, grace=0.2)
            await stack.enter_async_context(proxy.listening(endpoint.listen))
        except (RuntimeError, OSError):
            raise CannotRun(
                f"Cannot listen on {endpoint.listen}: the port is taken, or the address is not "
                f"this computer's."
            ) from None
        stack.push_async_callback(checks.enter_graceful_shutdown)
        yield dispatcher


@dataclass
class _GrpcHandlers(grpc.GenericRpcHandler):
    dispatcher: Dispatcher
    _calls: "WeakSet[asyncio.Task[Any]]" = field(default_factory=WeakSet)

    async def end_calls(self) -> None:
        """gRPC stops without waiting for them, and one may wait for a commit that never comes."""
        for task in (tasks := list(self._calls)):
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=1)

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        metadata: dict[str, Any] = dict(handler_call_details.invocation_metadata)
        if not (handler := self.dispatcher.handler(handler_call_details.method, metadata)):
            return None

        async def serve(request: Any, context: Context) -> None:
            self._calls.add(cast("asyncio.Task[Any]", asyncio.current_task()))
            failure = await self.dispatcher.serve(
                handler, context.peer(), metadata, request, context.write
            )
            if isinstance(failure, MQError):
                code, message, details = to_status(failure)
                trailers = ((DETAILS, details), ("waypost-status", failure.status.name))
                await context.abort(code, message, trailers)
            elif failure:
                await context.abort(grpc.StatusCode.UNAVAILABLE, str(failure))

        # A single answer is written like a stream's, so that it too counts as unread until taken.
        make: Any = grpc.unary_stream_rpc_method_handler
        return (grpc.stream_stream_rpc_method_handler if handler.takes_stream else make)(serve)


@dataclass
class _GuardedReflection(grpc.aio.ServerInterceptor):
    authenticator: Authenticator

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        handler = await continuation(handler_call_details)
        if not handler or not handler_call_details.method.startswith("/grpc.reflection."):
            return handler

        async def serve(requests: Any, context: Context) -> AsyncIterator[Any]:
            authorization = dict(handler_call_details.invocation_metadata).get("authorization")
            try:
                caller, _ = self.authenticator.identify(context.peer(), authorization)
                self.authenticator.require_known(caller)
            except MQError as refusal:
                await context.abort(*to_status(refusal)[:2])
            async for response in handler.stream_stream(requests, context):
                yield response

        return handler._replace(stream_stream=serve)


@dataclass
class _Tunnels:
    dispatcher: Dispatcher
    compression: bool

    async def OpenTunnel(self, frames: AsyncIterator[TunnelFrame], call: Call) -> None:
        serve = partial(self.dispatcher.serve_in_tunnel, (call.caller, call.certificate))
        tunnel = Tunnel(False, self.compression, serve)
        tunnel.most_bytes = limits.EDGE_BYTES_IN_CALLS if call.caller.edge else None
        await call.write(tunnel.greeting())
        await tunnel.run(frames, call.write)
        if tunnel.is_over_its_limit:
            log.warning(
                "Closed a connection of the edge %s: %s", call.caller.edge, tunnel.why_closed
            )
        raise ConnectionError(tunnel.why_closed)
