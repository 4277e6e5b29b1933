"""Saving MCP servers' OAuth tokens in a file."""

import asyncio
import hashlib
import time
from typing import TYPE_CHECKING

import msgspec

from soba.config.files import edit_json_file, read_json_object
from soba.config.home import HomePaths
from soba.config.validation import convert_or_raise
from soba.core.errors import ConfigError

if TYPE_CHECKING:
    from mcp.client.oauth import StoreKey

VERSION = 1


class _Entry(msgspec.Struct):
    value: str
    server: str
    """A digest of the URL, as a URL may hold a key."""
    expires: float | None


class _TokenFile(msgspec.Struct):
    version: int = VERSION
    entries: dict[str, _Entry] = {}


class OAuthTokenStore:
    """The file-backed store in which the MCP SDK keeps OAuth tokens.

    The SDK's keys are made from the server's URL, so a token is never sent to another server.
    """

    def __init__(self, home: HomePaths) -> None:
        self._path = home.state / "mcp-tokens.json"

    async def get(self, key: "StoreKey", /) -> str | None:
        """Return the value saved under `key`, unless there is none or it has expired."""
        entry = self._entries().get(str(key))
        return entry.value if entry else None

    async def compare_and_set(
        self, key: "StoreKey", expected: str | None, value: str | None, ttl: int | None, /
    ) -> bool:
        """Replace the value under `key` if it is still `expected`, and return whether it was.

        A `value` of None deletes the entry. `ttl` is in seconds.
        """

        def swap() -> bool:
            with edit_json_file(self._path) as content:
                entries = self._entries()
                current = entries.pop(str(key), None)
                if (current.value if current else None) != expected:
                    return False
                if value is not None:
                    server = _digest(key.context.server_url) if key.context else ""
                    expires = None if ttl is None else time.time() + ttl
                    entries[str(key)] = _Entry(value, server, expires)
                content |= msgspec.to_builtins(_TokenFile(entries=entries))
            return True

        return await asyncio.to_thread(swap)  # another process may hold the lock

    def forget(self, url: str) -> bool:
        """Delete all that is saved for a server, and return whether there was anything."""
        server = _digest(url)
        if all(entry.server != server for entry in self._entries().values()):
            return False
        with edit_json_file(self._path) as content:
            kept = {key: one for key, one in self._entries().items() if one.server != server}
            content |= msgspec.to_builtins(_TokenFile(entries=kept))
        return True

    def _entries(self) -> dict[str, _Entry]:
        content = read_json_object(self._path) or {}
        if content.get("version", VERSION) != VERSION:
            raise ConfigError(f"{self._path} was written by a newer Soba. Update Soba.")
        entries, now = convert_or_raise(content, _TokenFile, str(self._path)).entries, time.time()
        return {key: one for key, one in entries.items() if not one.expires or one.expires > now}


def _digest(url: str) -> str:
    return hashlib.sha256(url.encode()).hexdigest()
