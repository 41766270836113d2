"""Certificate and token files, read again whenever they are renewed, and who a call is for."""

import re
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import grpc
from google.protobuf.message import DecodeError

from waypost.model.callers import Caller
from waypost.model.errors import invalid
from waypost.model.limits import KIB
from waypost.v1.security_pb2 import OnBehalf
from waypost.wire.channels import Options, open_channel
from waypost.wire.files import LastGood, bad_file, read_file

if TYPE_CHECKING:
    from waypost.wire.certificates import TlsFiles

AS_USER = "waypost-as-bin"
ON_BEHALF = "waypost-for-bin"
# link.proto describes these.
TO, ONWARD, HOPS = "waypost-to", "waypost-onward", "waypost-hops"
PRIORITY, WAIT, EDGE = "waypost-priority", "waypost-wait", "waypost-edge"

Metadata = tuple[tuple[str, str | bytes], ...]

# A certificate that was issued just now may seem to be from the future, since clocks differ.
_EARLY = timedelta(minutes=1)
# gRPC drops calls whose headers are larger.
_TOKEN_BYTES = 8 * KIB


@dataclass(frozen=True)
class Credentials:
    """The paths of a CA, a certificate and its key. It is false if TLS is off."""

    ca: Path | None = None
    cert: Path | None = None
    key: Path | None = None
    tls: bool = False
    """Use TLS even with no files, trusting the system's CAs."""
    _last_good: "LastGood[TlsFiles]" = field(
        default_factory=lambda: LastGood("certificate"), init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        if bool(self.cert) != bool(self.key):
            raise invalid("A certificate and its key go together.")

    def __bool__(self) -> bool:
        return bool(self.tls or self.ca or self.cert)

    def read(self) -> tuple[bytes | None, ...]:
        """What the files hold now, in gRPC's order. It raises if anything is wrong with them."""
        if not (self.ca or self.cert):
            return None, None, None
        files = self._load()
        if flaw := files.flaw(_EARLY):
            raise bad_file(flaw)
        self._last_good.value = files
        return files.for_grpc()

    def usable(self) -> tuple[bytes | None, ...]:
        """Like `read`, but it logs what is wrong, and carries on with the best files it has seen.

        It raises only if they have never loaded. The result differs after a renewal.
        """
        return self.files().for_grpc() if self.ca or self.cert else (None, None, None)

    def channel(self, address: str, options: Options = ()) -> grpc.aio.Channel:
        tls = grpc.ssl_channel_credentials(*self.usable()) if self else None
        return open_channel(address, tls, options)

    def files(self) -> "TlsFiles":
        """The best that it has seen."""
        return self._last_good.refresh(self._load, lambda files: files.flaw())

    def _load(self) -> "TlsFiles":
        from waypost.wire import certificates

        return certificates.load(self.ca, self.cert, self.key)


def read_token(path: Path) -> str:
    """The token in a file. A refusal never quotes it."""
    if not (token := read_file(path, pipe_ok=True).strip()):
        why = "it is empty"
    elif not re.fullmatch(rb"[!-~]+", token):
        why = "a token is one word in ASCII, with no spaces, and not in UTF-16"
    elif len(token) > _TOKEN_BYTES:
        why = f"it is longer than {_TOKEN_BYTES // KIB} KiB"
    else:
        return token.decode()
    raise invalid(f"{path} does not hold a token: {why}.")


def on_behalf(caller: Caller, machine: str) -> Metadata:
    """How a machine says for whom it is calling."""
    claim = OnBehalf(
        user=caller.user, groups=caller.groups, encrypted=caller.encrypted, origin=machine
    )
    return ((ON_BEHALF, claim.SerializeToString()),)


def claimed_caller(value: bytes) -> Caller:
    try:
        claim = OnBehalf.FromString(value)
    except DecodeError:
        raise invalid(f"{ON_BEHALF} is malformed.") from None
    return Caller(claim.user, tuple(claim.groups), claim.encrypted, claim.origin)
