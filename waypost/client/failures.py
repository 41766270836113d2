"""Says why a queue manager could not be reached, or that this is not known."""

import asyncio
import ssl
from contextlib import suppress

from waypost.model.errors import MQError
from waypost.model.status import Status
from waypost.model.values import host_and_port
from waypost.wire.credentials import Credentials
from waypost.wire.errors import CLOSED, LATE, REFUSED, cause, refusal_in

_PROBE = 1.0


def unreachable(address: str, error: BaseException) -> MQError:
    if refusal := refusal_in(error):
        return _unavailable(refusal.message)  # It answered, but could not reach the queue's host.
    if (why := cause(error)) == REFUSED:
        return _unavailable(
            f"No queue manager answers at {address} ({why}). Start one, for instance with "
            f"`waypost up`, or name another in WAYPOST_SERVER."
        )
    # That is how gRPC reports a TLS handshake that it gave up waiting for.
    if why == LATE or "Handshake read failed (Endpoint closing)" in why:
        return _unavailable(
            f"The queue manager at {address} did not answer in time. The cause is not known: it "
            f"may be busy or frozen, or the line may be slow or down."
        )
    return _unavailable(f"Cannot reach the queue manager at {address}: {why}.")


async def diagnose(address: str, credentials: Credentials, error: BaseException) -> MQError:
    """Like `unreachable`, but tries out whether a connection was closed because of TLS."""
    if cause(error) == CLOSED:
        try:
            credentials.read()
        except MQError as fault:
            return _unavailable(f"Cannot reach the queue manager at {address}. {fault.message}")
        if not credentials and await _tls_probe(address, None):
            return _unavailable(f"The queue manager at {address} expects TLS. Give its CA.")
        if (
            credentials.cert
            and await _tls_probe(address, None)
            and await _tls_probe(address, credentials) is False
        ):
            return _unavailable(
                f"The queue manager at {address} refuses the certificate {credentials.cert}. It is "
                f"not from a CA that it trusts, is not for clients, or is not valid by its clock."
            )
    return unreachable(address, error)


def forked() -> MQError:
    return MQError(
        Status.MQ_ERROR_INVALID_HANDLE,
        "gRPC cannot be used after a fork from a process that has used it. Start workers with "
        "multiprocessing's 'spawn' or 'forkserver' method.",
    )


async def _tls_probe(address: str, credentials: Credentials | None) -> bool | None:
    """Whether a gRPC server speaks after a TLS handshake. None if it could not be found out.

    Nothing is sent to it, so it need not be trusted.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    host, port = host_and_port(address)
    with suppress(OSError):
        if credentials and credentials.cert:
            context.load_cert_chain(credentials.cert, credentials.key, password=b"")
        async with asyncio.timeout(_PROBE):
            reader, writer = await asyncio.open_connection(host, port, ssl=context)
            try:
                return bool(await reader.read(1))
            except OSError:
                return False
            finally:
                writer.transport.abort()
    return None


def _unavailable(message: str) -> MQError:
    return MQError(Status.MQ_ERROR_SERVICE_NOT_AVAILABLE, message)
