"""The CA with which a hub signs edges.

The hub makes that CA itself, and nobody else trusts it. Its name constraints let it sign only for
the group of edges, and a certificate in that group is an edge's, whatever else it says.
"""

import asyncio
import hashlib
import logging
import secrets
from datetime import timedelta
from functools import lru_cache
from typing import TYPE_CHECKING

from queuemanager.cluster.directory import DirectoryClient
from queuemanager.engine.commands.hub import SetHubRecord
from queuemanager.runner import Runner
from waypost.model.callers import EDGES
from waypost.serving.tasks import Signal
from waypost.v1 import directory_pb2
from waypost.wire.credentials import Credentials

if TYPE_CHECKING:
    from waypost.wire.certificates import TlsFiles

log = logging.getLogger("waypost.queuemanager")

NAME_PREFIX = "Waypost edge CA "
# It is replaced along with the CA behind the hub's own certificate, so it need never expire.
_LIFE = timedelta(days=36500)
_SECONDS_BETWEEN_LOOKS = 2


class EdgeAuthority:
    def __init__(self, runner: Runner, credentials: Credentials) -> None:
        self.trust_version = b""
        """It changes with the hub's CAs, which its edges must then fetch."""
        self.changed = Signal()
        self.must_share = asyncio.Event()
        self.anchor = ""
        """The fingerprint of the CA behind the hub's own certificate."""
        self.trusted = b""
        """The CAs in the hub's --ca."""
        self._runner, self._records, self._credentials = runner, runner.engine.hub, credentials
        self.look_at_files()

    def certificates(self, files: "TlsFiles") -> list[bytes]:
        if not (known := self.known()):
            return []
        trusted = _fingerprints(files.authorities)
        return [each["certificate"].encode() for each in known if each["anchor"] in trusted]

    async def keep_shared(self, directory: DirectoryClient) -> None:
        """The directory keeps their certificates, since edges must outlive this machine's disk."""
        if self._credentials and not self._runner.engine.identity.edge:
            await directory.keep_telling(self.must_share, lambda: self._share(directory))

    async def _share(self, directory: DirectoryClient) -> None:
        from waypost.wire.issuing import name_if_only_for

        known = {each["certificate"]: each["anchor"] for each in self.known()}
        request = directory_pb2.ShareEdgeAuthoritiesRequest(
            machine=str(self._runner.engine.identity.guid),
            authorities=[
                directory_pb2.EdgeAuthority(certificate=pem, anchor=anchor)
                for pem, anchor in known.items()
            ],
        )
        for each in (await directory.ask(lambda d: d.ShareEdgeAuthorities, request)).authorities:
            if each.certificate not in known and (
                name := name_if_only_for(EDGES, each.certificate.encode())
            ):
                record = {"name": name, "certificate": each.certificate, "anchor": each.anchor}
                await self._runner.run(SetHubRecord(self._records.inherited, name, record))
                log.info("Edges that %s signed are accepted again, though its key is lost", name)

    def known(self) -> list[dict[str, str]]:
        own = [each | {"anchor": anchor} for anchor, each in self._records.authorities.items()]
        return [each for _, each in self._records.inherited.items()] + own

    async def watch_files(self) -> None:
        while self._credentials:
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            self.look_at_files()

    async def signer(self) -> dict[str, str]:
        """Its `name`, `certificate` and `key`. It is made when it is first needed."""
        from waypost.wire import issuing

        self.look_at_files()
        if found := self._records.authorities.get(anchor := self.anchor):
            return found
        key, name = issuing.new_key(), NAME_PREFIX + secrets.token_hex(8)
        signer = issuing.Signer.own(subject := issuing.subject_of(name), key)
        certificate = issuing.sign(
            subject, key.public_key(), signer, _LIFE, is_ca=True, only_for_group=EDGES
        )
        made = {
            "name": name,
            "certificate": certificate.decode(),
            "key": issuing.key_in_pem(key).decode(),
        }
        await self._runner.run(SetHubRecord(self._records.authorities, anchor, made))
        self.must_share.set()
        log.info(
            "Made a CA that signs edges alone, %s. It is kept in this machine's database", name
        )
        return made

    def look_at_files(self) -> None:
        self.anchor, self.trusted = "", b""
        if self._credentials:
            from waypost.wire.issuing import fingerprint

            files = self._credentials.files()
            self.anchor = fingerprint(anchor).hex() if (anchor := files.anchor()) else ""
            self.trusted = b"".join(files.authorities)
        version = hashlib.sha256(self.anchor.encode() + self.trusted).digest()[:8]
        if version != self.trust_version:
            self.trust_version = version
            self.changed.notify()


@lru_cache(maxsize=2)
def _fingerprints(authorities: tuple[bytes, ...]) -> list[str]:
    from waypost.wire import certificates, issuing

    return [issuing.fingerprint(each).hex() for each in certificates.parsed(authorities)]
