"""A shop's side of joining a hub: it makes its key, gets its certificate, and renews that."""

import asyncio
import hashlib
import json
import logging
import math
import ssl
from collections.abc import Mapping
from contextlib import closing, suppress
from datetime import timedelta
from itertools import cycle
from pathlib import Path
from time import monotonic
from typing import Any

import grpc

from queuemanager.cluster.connections import SECONDS_TO_DIAL
from queuemanager.cluster.uplink import RENEWED, Uplink
from waypost.model import limits, trust
from waypost.model.backoff import Backoff
from waypost.model.errors import MQError
from waypost.model.status import Status
from waypost.model.trust import Token
from waypost.model.values import host_and_port
from waypost.serving.credentials import ASKS_FOR_THE_CA
from waypost.serving.storage import CannotRun
from waypost.v1 import trust_pb2 as pb
from waypost.v1.trust_pb2_grpc import TrustServiceStub
from waypost.wire.channels import open_channel
from waypost.wire.credentials import Credentials
from waypost.wire.errors import cause, refusal_in
from waypost.wire.files import replace_files

log = logging.getLogger("waypost.queuemanager")

_VERSION = 1
_LONGEST_WAIT = 3600.0
_PATIENT = [("grpc.min_reconnect_backoff_ms", int(SECONDS_TO_DIAL * 1000))]
_LARGEST_BUNDLE = 4 * limits.MIB


class EdgeFolder:
    """The folder `edge`, in the data folder of a machine that has joined a hub."""

    def __init__(self, data: Path) -> None:
        self._folder = folder = data / "edge"
        self._file = folder / "joined.json"
        self._ca, self._cert, self._key = (
            folder / "ca.crt",
            folder / "edge.crt",
            folder / "edge.key",
        )
        self.credentials = Credentials(self._ca, self._cert, self._key)
        self._facts: Mapping[str, Any] = {}
        self._renewed_at = -math.inf
        try:
            self._facts = json.loads(self._file.read_bytes())
            if self._facts["version"] != _VERSION:
                raise ValueError("a newer release wrote it")
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise CannotRun(f"Cannot read {self._file}: {error}.") from None

    @property
    def hub(self) -> list[str]:
        """Empty unless it has joined."""
        return str(self._facts["hub"]).split(",") if self._facts else []

    @property
    def is_unfinished(self) -> bool:
        return not self._facts and any(self._folder.glob("joining-*.key"))

    @property
    def name(self) -> str:
        return str(self._facts.get("name", ""))

    async def join(self, token: Token, addresses: list[str]) -> None:
        """Tries until the hub answers. A token that it has joined with already changes nothing."""
        from waypost.wire import issuing

        hashed = hashlib.sha256(token.secret).hexdigest()[:16]
        if hashed in (used := self._facts.get("tokens", [])):
            return
        # The key is stored first, so that a retry after a lost reply or a crash shows the same one.
        if not (pending := self._folder / f"joining-{hashed}.key").exists():
            self._save((pending, issuing.key_in_pem(issuing.new_key()), 0o600))
        public_key = issuing.public_der(issuing.key_from_pem(key := pending.read_bytes()))
        request = pb.JoinHubRequest(secret=token.secret, public_key=public_key)
        issued = await _ask_until_answered(addresses, token.fingerprint, request)
        facts = {"version": _VERSION, "name": token.name, "hub": ",".join(token.hub)}
        facts["tokens"] = [*used, hashed]
        self._take(issued, facts, (self._key, key, 0o600))
        for each in self._folder.glob("joining-*.key"):
            each.unlink()
        log.info("Joined the hub at %s, as the edge %s", facts["hub"], token.name)

    async def keep_renewed(self, uplink: Uplink) -> None:
        uplink.on_attached.append((attached := asyncio.Event()).set)
        backoff = Backoff(first=1, longest=_LONGEST_WAIT)
        while True:
            attached.clear()
            wait = min(_LONGEST_WAIT, limits.RENEW_AFTER_SECONDS)
            try:
                if uplink.is_attached and self._is_due(uplink.trust_version):
                    await self._renew(uplink)
                    backoff.reset()
            except (MQError, CannotRun, grpc.aio.AioRpcError) as error:
                log.warning("Cannot renew this machine's certificate yet: %s", cause(error))
                wait = backoff.next()
            with suppress(TimeoutError):
                await asyncio.wait_for(attached.wait(), wait)

    def _is_due(self, trust_version: bytes) -> bool:
        left = self.credentials.files().own.not_valid_after_utc - trust.now()
        is_old = left < timedelta(
            seconds=limits.EDGE_CERTIFICATE_SECONDS - limits.RENEW_AFTER_SECONDS
        )
        # If this machine's clock is far ahead of the hub's, even a new certificate looks old.
        is_old &= monotonic() - self._renewed_at > limits.RENEW_AFTER_SECONDS
        return is_old or trust_version.hex() not in ("", self._facts["trust_version"])

    async def _renew(self, uplink: Uplink) -> None:
        from waypost.wire import issuing

        request = pb.RenewCertificateRequest(
            public_key=issuing.public_der(self.credentials.files().own)
        )
        async with uplink.connect() as connection:
            response = await TrustServiceStub(connection.channel).RenewCertificate(request)
            self._take(response.issued, self._facts)
            self._renewed_at = monotonic()
            log.info("Renewed this machine's certificate")
            # The hub would end the connection when the old one expires, or its CA is dropped.
            connection.close(RENEWED)

    def _take(
        self, issued: pb.EdgeCertificate, facts: Mapping[str, Any], *more: tuple[Path, bytes, int]
    ) -> None:
        facts = {**facts, "trust_version": issued.trust_version.hex()}
        self._save(
            *more,
            (self._ca, issued.authorities, 0o644),
            (self._cert, issued.certificate, 0o644),
            (self._file, json.dumps(facts, indent=1).encode(), 0o600),
        )
        self._facts = facts

    def _save(self, *files: tuple[Path, bytes, int]) -> None:
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            replace_files(*files)
        except OSError as error:
            raise CannotRun(f"Cannot write to {self._folder}: {error.strerror}.") from None


async def _ask_until_answered(
    addresses: list[str], fingerprint: bytes, request: pb.JoinHubRequest
) -> pb.EdgeCertificate:
    backoff, logged, turns = Backoff(first=0.2), set(), cycle(addresses)
    while True:
        address = next(turns)
        try:
            async with asyncio.timeout(2 * SECONDS_TO_DIAL):
                tls = grpc.ssl_channel_credentials(await _pinned_authority(address, fingerprint))
                async with open_channel(address, tls, _PATIENT) as channel:
                    return (await TrustServiceStub(channel).JoinHub(request)).issued
        except (grpc.aio.AioRpcError, OSError) as error:
            refusal = refusal_in(error)
            if refusal and refusal.status is not Status.MQ_ERROR_MESSAGE_STORAGE_FAILED:
                raise CannotRun(
                    f"The hub at {address} refuses this machine. {refusal.message}"
                ) from None
            if (why := (address, cause(error))) not in logged:
                logged.add(why)
                log.warning("Cannot join the hub at %s yet (%s), and will keep trying", *why)
        await asyncio.sleep(backoff.next())


async def _pinned_authority(address: str, fingerprint: bytes) -> bytes:
    """Fetches the hub's CAs unchecked, and gives the one that the token names."""
    from waypost.wire import certificates, issuing

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols([ASKS_FOR_THE_CA])
    host, port = host_and_port(address)
    reader, writer = await asyncio.open_connection(host, port, ssl=context)
    bundle = b""
    with closing(writer):
        if writer.get_extra_info("ssl_object").selected_alpn_protocol() == ASKS_FOR_THE_CA:
            while len(bundle) < _LARGEST_BUNDLE and (more := await reader.read(limits.MIB)):
                bundle += more
    with suppress(MQError):
        for block in certificates.blocks_in(Path(), bundle, "certificate"):
            with suppress(*certificates.UNPARSED):
                if [fingerprint] == list(map(issuing.fingerprint, certificates.parsed((block,)))):
                    return block
    raise ConnectionError("it does not have the CA that the token names, so it is not that hub")
