"""Whom a daemon accepts, beyond what its CA file says."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from waypost.model.callers import Caller
from waypost.serving.expiry import Expiries
from waypost.serving.revocations import Revocations

if TYPE_CHECKING:
    from waypost.wire.certificates import TlsFiles


@dataclass
class Trust:
    revocations: Revocations
    expiries: Expiries
    origin_of: Callable[[Caller, str, str], Caller]
    """Given a routing server, the machine that it says a call is from, and the method: that one."""
    for_edges: frozenset[str]
    """The only calls that an edge, or one of its users, may make."""
    check_edge: Callable[[str], None] = lambda name: None
    """Refuses a name that no edge can have."""
    edge_authorities: Callable[["TlsFiles"], Sequence[bytes]] = lambda files: ()
    """A hub's own CAs, which sign edges alone."""
    own_edge: str = ""
    """This machine's name, if it is an edge."""
