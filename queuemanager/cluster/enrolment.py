"""The hub's side of joining: invitations, and the CA with which it signs edges.

The hub makes that CA itself, and nobody else trusts it. Its name constraints let it sign only for
the group of edges, and a certificate in that group is an edge's, whatever else it says.
"""

import asyncio
import hashlib
import logging
import secrets
from collections.abc import Iterator
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from queuemanager.cluster.directory import DirectoryClient
from queuemanager.cluster.peers import Peers
from queuemanager.engine.commands.hub import SetHubRecord
from queuemanager.runner import Runner
from waypost.model import limits, trust, values
from waypost.model.backoff import Backoff
from waypost.model.callers import EDGES, Caller, denied
from waypost.model.errors import MQError, invalid, quote
from waypost.model.refusals import not_for_an_edge
from waypost.model.trust import Certificate
from waypost.serving.authorisation import log_audit
from waypost.serving.daemon import Signal
from waypost.serving.revocations import Revocations
from waypost.v1 import directory_pb2
from waypost.v1 import trust_pb2 as pb
from waypost.wire.credentials import Credentials

if TYPE_CHECKING:
    from waypost.wire.certificates import TlsFiles

log = logging.getLogger("waypost.queuemanager")

_AUTHORITY = "Waypost edge CA "
# It is replaced along with the CA behind the hub's own certificate, so it need never expire.
_AUTHORITY_LIFE = timedelta(days=36500)
_SECONDS_TO_REPEAT_A_JOIN = 7 * limits.INVITATION_SECONDS
_SECONDS_BETWEEN_LOOKS = 2
_MOST_NAMED = 20


class Enrolment:
    def __init__(
        self, runner: Runner, peers: Peers, credentials: Credentials, revocations: Revocations
    ) -> None:
        self.trust_version = b""
        """It changes with the hub's CAs, which its edges must then fetch."""
        self.changed = Signal()
        self.must_share = asyncio.Event()
        self._runner, self._peers, self._records = runner, peers, runner.engine.hub
        self._credentials, self._revocations = credentials, revocations
        self._one_at_a_time = asyncio.Lock()
        self._look_at_files()

    def authorities(self, files: "TlsFiles") -> list[bytes]:
        if not (known := self._known_authorities()):
            return []
        trusted = _fingerprints(files.authorities)
        return [each["certificate"].encode() for each in known if each["anchor"] in trusted]

    async def keep_authorities_shared(self, directory: DirectoryClient) -> None:
        """The directory keeps their certificates, since edges must outlive this machine's disk."""
        backoff = Backoff(first=1, longest=600)
        while self._credentials and not self._runner.engine.identity.edge:
            await self.must_share.wait()
            self.must_share.clear()
            try:
                if directory.configured:
                    await self._share(directory)
                backoff.reset()
            except MQError:
                await directory.changed.wait(backoff.next())
                self.must_share.set()

    async def _share(self, directory: DirectoryClient) -> None:
        from waypost.wire.issuing import name_if_only_for

        known = {each["certificate"]: each["anchor"] for each in self._known_authorities()}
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

    def _known_authorities(self) -> list[dict[str, str]]:
        own = [each | {"anchor": anchor} for anchor, each in self._records.authorities.items()]
        return [each for _, each in self._records.inherited.items()] + own

    def certificates(self) -> Iterator[Certificate]:
        """The latest of each machine that dials out to this one."""
        for each in self._records.certificates.values():
            if self._peers.by_name(each["name"]):
                yield _certificate(each)

    def remember(self, certificate: Certificate) -> None:
        times = {key: values.to_micros(getattr(certificate, key)) for key in ("issued", "expires")}
        record = {**certificate._asdict(), **times, "groups": list(certificate.groups)}
        key, table = certificate.name.lower(), self._records.certificates
        self._runner.start(SetHubRecord(table, key, record))

    def refusal_of(self, name: str) -> MQError | None:
        """If the latest certificate of a machine that dials out has been revoked."""
        stored = self._records.certificates.get(name.lower())
        return self._revocations.refusal(_certificate(stored)) if stored else None

    def warnings(self) -> list[str]:
        current = [
            each["name"] for each in self._known_authorities() if each["anchor"] == self._anchor
        ]
        behind = sorted(
            each.name
            for each in self.certificates()
            if each.issuer.startswith(_AUTHORITY)
            and each.issuer not in current
            and not self._revocations.refusal(each)
        )
        names = ", ".join(behind[:_MOST_NAMED]) + " …" * (len(behind) > _MOST_NAMED)
        return [f"{len(behind):,} edge(s) still need the old CA: {names}"] if behind else []

    async def watch_files(self) -> None:
        while self._credentials:
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            self._look_at_files()

    async def invite(self, name: str, hub: list[str], secret_hash: bytes, by: Caller) -> bytes:
        """Gives the fingerprint for the token. It voids any earlier invitation for the name."""
        me = self._runner.engine.identity
        self._require_fit_to_be_a_hub(hub)
        if len(name) > 64 or len(secret_hash) != hashlib.sha256().digest_size:
            raise invalid("An edge's name has up to 64 characters, and a secret's hash 32 bytes.")
        if name.lower() == me.name.lower() or self._peers.is_dialled(name.lower()):
            raise not_for_an_edge(name)
        async with self._one_at_a_time:
            await self._authority()
            if not self._records.invitations.one("secret", secret_hash.hex()):
                # A clock that is ahead may have dated a revocation.
                revoked = (
                    r.until for r in self._revocations.all() if r.name.lower() == name.lower()
                )
                issued = max([values.now(), *(values.to_micros(each) + 1 for each in revoked)])
                record = {
                    "name": name,
                    "secret_hash": secret_hash.hex(),
                    "issued": issued,
                    "key": "",
                }
                await self._runner.run(
                    SetHubRecord(self._records.invitations, name.lower(), record)
                )
                log_audit({"event": "invited", "name": name, "user": by.user})
        return bytes.fromhex(self._anchor)

    async def join(self, secret: bytes, public_key: bytes) -> pb.EdgeCertificate:
        hashed, key = (hashlib.sha256(each).hexdigest() for each in (secret, public_key))
        async with self._one_at_a_time:
            if not (invitation := self._records.invitations.one("secret", hashed)):
                raise _no_use("is not known to this hub, or a later one has replaced it")
            name, issued, used_by = invitation["name"], invitation["issued"], invitation["key"]
            good_for = _SECONDS_TO_REPEAT_A_JOIN if used_by else limits.INVITATION_SECONDS
            if used_by not in ("", key):
                log_audit({"event": "token used again", "name": name, "key": key})
                raise _no_use("has been used by another machine")
            if values.now() > issued + good_for * 10**6:
                raise _no_use("has expired")
            certificate = await self._sign(name, public_key, values.from_micros(issued))
            if not used_by:
                table, used = self._records.invitations, invitation | {"key": key}
                await self._runner.run(SetHubRecord(table, name.lower(), used))
                log_audit({"event": "joined", "name": name, "key": key})
        return certificate

    async def renew(self, old: Certificate | None, public_key: bytes) -> pb.EdgeCertificate:
        """It keeps the time of issue, so that renewing cannot outrun a revocation."""
        own = [each["name"] for each in self._known_authorities()]
        if not old or old.issuer not in own:
            raise denied("A hub renews only the certificates that it has issued itself.")
        async with self._one_at_a_time:
            return await self._sign(old.name, public_key, old.issued)

    async def _sign(self, name: str, public_key: bytes, issued: datetime) -> pb.EdgeCertificate:
        from waypost.wire import issuing

        authority, life = (
            await self._authority(),
            timedelta(seconds=limits.EDGE_CERTIFICATE_SECONDS),
        )
        facts = Certificate(name, (EDGES,), authority["name"], issued, trust.now() + life)
        if refusal := self._revocations.refusal(facts):
            raise refusal
        key = issuing.key_from_pem(authority["key"].encode())
        signer = issuing.Signer.own(issuing.subject_of(authority["name"]), key)
        subject, public = issuing.subject_of(name, [EDGES]), issuing.public_key_from(public_key)
        certificate = issuing.sign(subject, public, signer, life, issued=issued)
        self.remember(facts)
        return pb.EdgeCertificate(
            certificate=certificate, authorities=self._trusted, trust_version=self.trust_version
        )

    async def _authority(self) -> dict[str, str]:
        from waypost.wire import issuing

        self._look_at_files()
        if found := self._records.authorities.get(anchor := self._anchor):
            return found
        key, name = issuing.new_key(), _AUTHORITY + secrets.token_hex(8)
        signer = issuing.Signer.own(subject := issuing.subject_of(name), key)
        certificate = issuing.sign(
            subject, key.public_key(), signer, _AUTHORITY_LIFE, is_ca=True, only_for_group=EDGES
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

    def _require_fit_to_be_a_hub(self, addresses: list[str]) -> None:
        me = self._runner.engine.identity
        self._look_at_files()
        if me.edge or not self._anchor or not addresses:
            raise invalid(
                f"{me.name} cannot invite. Ask the hub, with --server. A hub needs TLS, with a "
                f"certificate from a CA in its --ca, and cannot be an edge."
            )
        from waypost.wire.certificates import hosts_of

        named = [each.lower() for each in hosts_of(self._credentials.files().own)]
        for host in (values.host_of(each).strip("[]") for each in addresses):
            if not any(fnmatchcase(host.lower(), each) for each in named):
                raise invalid(
                    f"The certificate of {me.name} does not name {quote(host)}, so a shop would "
                    f"refuse it. Ask the hub itself, with --server, or run "
                    f"`waypost certs issue {me.name} --host HOST`."
                )

    def _look_at_files(self) -> None:
        self._anchor, self._trusted = "", b""
        if self._credentials:
            from waypost.wire.issuing import fingerprint

            files = self._credentials.files()
            self._anchor = fingerprint(anchor).hex() if (anchor := files.anchor()) else ""
            self._trusted = b"".join(files.authorities)
        version = hashlib.sha256(self._anchor.encode() + self._trusted).digest()[:8]
        if version != self.trust_version:
            self.trust_version = version
            self.changed.notify()


def _certificate(stored: dict[str, Any]) -> Certificate:
    times = {key: values.from_micros(stored[key]) for key in ("issued", "expires")}
    return Certificate(**{**stored, **times, "groups": tuple(stored["groups"])})


@lru_cache(maxsize=2)
def _fingerprints(authorities: tuple[bytes, ...]) -> list[str]:
    from waypost.wire import certificates, issuing

    return [issuing.fingerprint(each).hex() for each in certificates.parsed(authorities)]


def _no_use(why: str) -> MQError:
    return denied(f"The token {why}. `waypost machine invite`, at the hub, makes a new one.")
