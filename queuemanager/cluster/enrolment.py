"""The hub's side of joining: invitations, and the certificates that it gives edges."""

import asyncio
import hashlib
from collections.abc import Iterator
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from typing import Any

from queuemanager.cluster.edge_authority import NAME_PREFIX, EdgeAuthority
from queuemanager.cluster.peers import Peers
from queuemanager.engine.commands.hub import SetHubRecord
from queuemanager.runner import Runner
from waypost.model import limits, trust, values
from waypost.model.callers import EDGES, Caller, denied
from waypost.model.errors import MQError, invalid, quote
from waypost.model.refusals import not_for_an_edge
from waypost.model.trust import Certificate
from waypost.serving.authorisation import log_audit
from waypost.serving.revocations import Revocations
from waypost.v1 import trust_pb2 as pb
from waypost.wire.credentials import Credentials

_SECONDS_TO_REPEAT_A_JOIN = 7 * limits.INVITATION_SECONDS
_MOST_NAMED = 20


class Enrolment:
    def __init__(
        self,
        runner: Runner,
        peers: Peers,
        credentials: Credentials,
        authority: EdgeAuthority,
        revocations: Revocations,
    ) -> None:
        self.authority = authority
        self._runner, self._peers, self._records = runner, peers, runner.engine.hub
        self._credentials, self._revocations = credentials, revocations
        self._one_at_a_time = asyncio.Lock()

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
            each["name"]
            for each in self.authority.known()
            if each["anchor"] == self.authority.anchor
        ]
        behind = sorted(
            each.name
            for each in self.certificates()
            if each.issuer.startswith(NAME_PREFIX)
            and each.issuer not in current
            and not self._revocations.refusal(each)
        )
        names = ", ".join(behind[:_MOST_NAMED]) + " …" * (len(behind) > _MOST_NAMED)
        return [f"{len(behind):,} edge(s) still need the old CA: {names}"] if behind else []

    async def invite(self, name: str, hub: list[str], secret_hash: bytes, by: Caller) -> bytes:
        """Gives the fingerprint for the token. It voids any earlier invitation for the name."""
        me = self._runner.engine.identity
        self._require_fit_to_be_a_hub(hub)
        if len(name) > 64 or len(secret_hash) != hashlib.sha256().digest_size:
            raise invalid("An edge's name has up to 64 characters, and a secret's hash 32 bytes.")
        if name.lower() == me.name.lower() or self._peers.is_dialled(name.lower()):
            raise not_for_an_edge(name)
        async with self._one_at_a_time:
            await self.authority.signer()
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
        return bytes.fromhex(self.authority.anchor)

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
        own = [each["name"] for each in self.authority.known()]
        if not old or old.issuer not in own:
            raise denied("A hub renews only the certificates that it has issued itself.")
        async with self._one_at_a_time:
            return await self._sign(old.name, public_key, old.issued)

    async def _sign(self, name: str, public_key: bytes, issued: datetime) -> pb.EdgeCertificate:
        from waypost.wire import issuing

        authority, life = (
            await self.authority.signer(),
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
            certificate=certificate,
            authorities=self.authority.trusted,
            trust_version=self.authority.trust_version,
        )

    def _require_fit_to_be_a_hub(self, addresses: list[str]) -> None:
        me = self._runner.engine.identity
        self.authority.look_at_files()
        if me.edge or not self.authority.anchor or not addresses:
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


def _certificate(stored: dict[str, Any]) -> Certificate:
    times = {key: values.from_micros(stored[key]) for key in ("issued", "expires")}
    return Certificate(**{**stored, **times, "groups": tuple(stored["groups"])})


def _no_use(why: str) -> MQError:
    return denied(f"The token {why}. `waypost machine invite`, at the hub, makes a new one.")
