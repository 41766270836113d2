"""Works out who is calling, and whether that kind of caller may make that call at all."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from waypost.model import callers, limits
from waypost.model.callers import WITHOUT_TLS, Caller, denied
from waypost.model.trust import Certificate
from waypost.serving.limits import OpenLimit, RateLimit, UnreadBytes
from waypost.serving.trust import Trust
from waypost.wire.credentials import AS_USER, EDGE, HOPS, ON_BEHALF, claimed_caller

if TYPE_CHECKING:
    from waypost.serving.tokens import Tokens

PASS_ON = "Routing"
"""The method name used for any call that a routing server is only asked to relay."""

_KINDS: dict[str, Callable[[Caller], bool]] = {
    "anyone": lambda caller: True,
    "a caller with a certificate or a token": lambda caller: bool(caller.user),
    "an administrator": lambda caller: caller.is_admin,
    "a machine": lambda caller: caller.is_machine,
    "a machine or a directory server": lambda caller: caller.is_daemon,
    "an edge": lambda caller: caller.is_edge,
}
_ANYONE, _KNOWN, _ADMIN, _MACHINE, _DAEMON, _EDGE = _KINDS

# Who may make each call. Calls open to anyone are still checked against the rights on their queue
# or machine. A call that is not listed is for administrators. An edge counts as a machine, for
# the calls in `Trust.for_edges`.
_WHO = {
    **dict.fromkeys(
        ["CreateQueue", "GetQueue", "GetSecurity", "UpdateQueue", "DeleteQueue"], _ANYONE
    ),
    **dict.fromkeys(
        ["ListQueues", "ResolveName", "AddQueue", "ChangeQueue", "RemoveQueue"], _ANYONE
    ),
    **dict.fromkeys(["LookupQueues", "PinLookup", "WatchQueues"], _ANYONE),
    **dict.fromkeys(["Send", "Receive", "Session", "CountMessages", "PurgeMessages"], _ANYONE),
    **dict.fromkeys(
        ["MoveMessages", "RetryMessages", "Explain", "Lease", "Commit", "Peek"], _ANYONE
    ),
    **dict.fromkeys(["ReserveIds", "ExcludeReceivers"], _ANYONE),
    **dict.fromkeys(["ScanMessages", "MendMessages", "InspectQueue"], _ANYONE),
    **dict.fromkeys(["GetStatus", "ListMachines", "ListServers", "ListDistributionLists"], _KNOWN),
    **dict.fromkeys(["Forward", "Attach", "FindQueue", "ExpandName"], _MACHINE),
    **dict.fromkeys(["ListHostedQueues", "PublishQueue", "PublishMulticast", PASS_ON], _MACHINE),
    **dict.fromkeys(["OpenTunnel", "AttachToHub", "PublishRevocations"], _MACHINE),
    "ShareEdgeAuthorities": _MACHINE,
    "JoinHub": _ANYONE,
    "RenewCertificate": _EDGE,
    "DescribeServer": _DAEMON,
}
# Each of these leaves a record on disk. Links and the directory's writes have bounds of their own.
_RECORDED = {
    "Session",
    "Receive",
    "Commit",
    "PurgeMessages",
    "MoveMessages",
    "AttachToHub",
    "RenewCertificate",
}


class Authenticator:
    """Identifies each call's caller by certificate or token, and applies per-caller limits."""

    def __init__(
        self,
        certificate_of: Callable[[str], Certificate | None] | None,
        tokens: "Tokens | None",
        trust: Trust,
        takes_anonymous: bool,
    ) -> None:
        self._certificate_of, self._tokens = certificate_of, tokens
        self._trust, self._takes_anonymous = trust, takes_anonymous
        self._of_edges = OpenLimit("calls", limits.EDGE_CALLS)
        self._new_calls = RateLimit("calls", limits.EDGE_NEW_CALLS)
        self._tunnels = OpenLimit("tunnels", limits.EDGE_CONNECTIONS)
        # Two limits, so that long-lived sessions and watches cannot crowd out short calls.
        self._calls = OpenLimit("calls", limits.CALLS_PER_CALLER)
        self._streams = OpenLimit("sessions and watches", limits.CALLS_PER_CALLER)
        self._unread: WeakValueDictionary[tuple[str, ...], UnreadBytes] = WeakValueDictionary()

    def unread_by(self, caller: Caller, peer: str) -> UnreadBytes:
        """Limits unread responses per connection and per caller, so a stall stays contained."""
        key = caller.user, caller.origin
        parent = self._unread.setdefault(key, UnreadBytes(limits.UNREAD_BYTES_PER_CALLER))
        own = UnreadBytes(limits.UNREAD_BYTES_PER_CONNECTION, None if caller.unchecked else parent)
        return self._unread.setdefault((*key, peer), own)

    @contextmanager
    def admitting(
        self, method: str, caller: Caller, metadata: Mapping[str, Any], in_tunnel: bool
    ) -> Iterator[Caller]:
        if not self._takes_anonymous and method != "JoinHub":
            self.require_known(caller)
        machine, caller = self._behind(method, caller, metadata)
        kind = _WHO.get(method, _ADMIN)
        if machine.is_edge:
            # Outside a tunnel, gRPC would buffer whatever an edge chose to send.
            if method != "OpenTunnel" and not in_tunnel:
                raise denied(f"{machine} is an edge, so only its queue manager can use its key.")
            if method not in self._trust.for_edges:
                raise denied(f"{method} is not for an edge, and {machine} is one.")
            self._trust.check_edge(machine.edge)
        is_allowed = machine.is_edge and kind == _MACHINE
        if not (is_allowed or _KINDS[kind](machine if kind == _MACHINE else caller)):
            raise denied(f"{method} is for {kind}, and {caller} is not one.")
        if machine.is_edge:
            if method in _RECORDED:
                self._new_calls.spend(machine.edge)
            with (self._of_edges if in_tunnel else self._tunnels).one(machine):
                yield caller
        elif kind == _MACHINE:
            # Machines have a link for each destination, and without TLS all look like one caller.
            yield caller
        else:
            lasting = method in ("Session", "WatchQueues", "Lease")
            with (self._streams if lasting else self._calls).one(caller):
                yield caller

    @staticmethod
    def require_known(caller: Caller) -> None:
        if not caller.user:
            raise denied("This daemon takes no anonymous callers. Give a certificate or a token.")

    def identify(self, peer: str, authorization: str | None) -> tuple[Caller, Certificate | None]:
        if not self._certificate_of:
            return WITHOUT_TLS, None
        if certificate := self._certificate_of(peer):
            if refusal := self._trust.revocations.refusal(certificate):
                raise refusal
            return callers.identified(certificate.name, certificate.groups), certificate
        if authorization is None:
            return Caller(encrypted=True), None
        scheme, _, token = authorization.partition(" ")
        if not self._tokens or scheme.lower() != "bearer":
            raise denied("This daemon takes no such token. It needs token keys, and `Bearer`.")
        return self._tokens.verify(token.strip()), None

    def _behind(
        self, method: str, caller: Caller, metadata: Mapping[str, Any]
    ) -> tuple[Caller, Caller]:
        """Who has made the call, behind any routing servers, and for whom."""
        if AS_USER in metadata:
            caller = callers.impersonated(caller, metadata[AS_USER].decode(errors="replace"))
        if HOPS in metadata and not caller.unchecked:
            origin, _, routing_servers = metadata[HOPS].partition(",")
            if not routing_servers or caller.is_edge:
                caller.require_machine(metadata[HOPS])
            elif caller.user != callers.machine_account(origin):
                caller = self._trust.origin_of(caller, origin, method)
                caller = callers.edge_caller(origin) if EDGE in metadata else caller
        if ON_BEHALF in metadata:
            return caller, callers.delegated_caller(caller, claimed_caller(metadata[ON_BEHALF]))
        if self._trust.own_edge and not caller.edge:
            return caller, replace(caller, alias=callers.at_edge(caller.user, self._trust.own_edge))
        return caller, caller
