"""Fetches the keys of service-account tokens from the cluster. The last good ones serve offline."""

import asyncio
import json
import logging
import os
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp

from waypost.model import limits
from waypost.model.errors import MQError
from waypost.model.status import Status
from waypost.model.values import join_address
from waypost.serving.storage import CannotRun
from waypost.serving.tokens import Tokens, keys_in
from waypost.wire.credentials import read_token
from waypost.wire.files import read_file, replace_files

log = logging.getLogger("waypost")

_FILE, _VERSION = "token-keys.json", 1
_SECONDS_FOR_A_FETCH, _SECONDS_FOR_THE_FIRST = 10, 3


class ClusterTokens(Tokens):
    def __init__(self, account: Path, data: Path, audience: str) -> None:
        self._account, self._file, self.audience = account, data / _FILE, audience
        self._known: dict[str, Any] = {}
        self._keys: list[Any] = []
        self._is_due, self._has_tried = asyncio.Event(), asyncio.Event()
        self._failure = ""

    def keys(self) -> list[Any]:
        if not self._keys:
            why = f"No token can be checked until the cluster has given its keys. {self._failure}"
            raise MQError(Status.MQ_ERROR_SERVICE_NOT_AVAILABLE, why.strip())
        return self._keys

    def on_unknown_key(self) -> None:
        self._is_due.set()

    @asynccontextmanager
    async def in_use(self) -> AsyncIterator[None]:
        if not (host := os.environ.get("KUBERNETES_SERVICE_HOST")):
            raise CannotRun("--cluster-tokens is for a pod, which has KUBERNETES_SERVICE_HOST.")
        read_token(self._account / "token")
        self._load()
        server = "https://" + join_address(host, os.environ.get("KUBERNETES_SERVICE_PORT", 443))
        self._is_due, self._has_tried = asyncio.Event(), asyncio.Event()
        refreshing = asyncio.create_task(self._keep_fresh(server))
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(0 if self._keys else _SECONDS_FOR_THE_FIRST):
                    await self._has_tried.wait()
            yield
        finally:
            refreshing.cancel()

    def _load(self) -> None:
        """A damaged file only costs a fetch."""
        with suppress(MQError, ValueError, LookupError, TypeError):
            if (saved := json.loads(read_file(self._file)))["version"] > _VERSION:
                raise CannotRun(f"{self._file} is from a newer release. Remove it, or run that.")
            self._adopt(saved)

    def _adopt(self, known: dict[str, Any]) -> None:
        keys, issuer = keys_in(self._file, json.dumps(known["keys"]).encode()), str(known["issuer"])
        self._known, self._keys, self.issuer = known, keys, issuer

    async def _keep_fresh(self, server: str) -> None:
        while True:
            try:
                await self._refresh(server)
                failure = ""
            except (
                aiohttp.ClientError,
                OSError,
                MQError,
                ValueError,
                LookupError,
                TypeError,
            ) as error:
                failure = f"Cannot fetch the token keys from {server}: {error or 'no answer'}."
                if failure != self._failure:
                    log.warning("%s%s", failure, " Keeping the last good ones." * bool(self._keys))
            self._failure = failure
            self._has_tried.set()
            # Anyone can show a token with an unknown key, and that must not flood the API server.
            await asyncio.sleep(limits.SECONDS_BETWEEN_KEY_FETCHES)
            with suppress(TimeoutError):
                async with asyncio.timeout(0 if failure else limits.TOKEN_KEY_SECONDS):
                    await self._is_due.wait()
            self._is_due.clear()

    async def _refresh(self, server: str) -> None:
        async with aiohttp.ClientSession(
            server,
            connector=aiohttp.TCPConnector(
                ssl=ssl.create_default_context(cafile=self._account / "ca.crt")
            ),
            headers={"Authorization": f"Bearer {read_token(self._account / 'token')}"},
            timeout=aiohttp.ClientTimeout(total=_SECONDS_FOR_A_FETCH),
            raise_for_status=True,
        ) as session:

            async def get(path: str) -> Any:
                async with session.get(path, allow_redirects=False) as response:
                    return await response.json(content_type=None)

            # The description's own jwks_uri may be outside the cluster.
            issuer = (await get("/.well-known/openid-configuration"))["issuer"]
            keys = await get("/openid/v1/jwks")
        await self.remember(issuer, keys)

    async def remember(self, issuer: str, keys: object) -> None:
        if (known := {"version": _VERSION, "issuer": issuer, "keys": keys}) != self._known:
            self._adopt(known)
            log.info("Loaded the cluster's token keys, of the issuer %s", issuer)
            await asyncio.to_thread(replace_files, (self._file, json.dumps(known).encode(), 0o600))
