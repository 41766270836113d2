"""What a hub remembers of the machines that dial out to it, and every machine's revocations.

Times are microseconds since 1970.
"""

from typing import Any

from queuemanager.engine.changes import Changes, Table


class HubRecords:
    def __init__(self, changes: Changes) -> None:
        self.away = Table[int](changes, "away")
        """By GUID: since when."""
        self.certificates = Table[dict[str, Any]](changes, "shop certificate")
        """By name: the `name`, `groups`, `issuer`, `issued` and `expires` of its latest."""
        self.invitations = Table[dict[str, Any]](
            changes, "invitation", index=lambda each: [("secret", each["secret_hash"])]
        )
        """By name: its `name`, `secret_hash`, when it was `issued`, and the `key` that used it."""
        self.authorities = Table[dict[str, str]](changes, "edge authority")
        """By the fingerprint of a trusted CA: the `name`, `certificate` and `key` of the CA that
        signs edges for as long as that one is trusted."""
        self.inherited = Table[dict[str, str]](changes, "inherited edge authority")
        """By name: the `name`, `certificate` and `anchor` of each such CA whose key was lost. Its
        anchor is that fingerprint."""
        self.revocations = Table[Any](changes, "revocation")
        """Each name, and the time up to which its certificates are refused."""
