"""The settings of one MCP server."""

import re
from functools import lru_cache
from typing import Annotated

from msgspec import Meta, structs

from soba.config.setting_types import Name, SettingsSection, Text

McpUrl = Annotated[
    str, Meta(pattern=r"^(https?://[^\s/?#]+|\$\{)\S*$", title="an http:// or https:// URL")
]


class McpServerSettings(SettingsSection, frozen=True, omit_defaults=True):
    """An MCP server: a `command` to start, or a `url` to reach."""

    command: Name | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    cwd: Text | None = None
    url: McpUrl | None = None
    headers: dict[str, str] = {}
    type: str | None = None
    disabled: bool = False
    disabled_reason: str = ""
    sandbox: bool = False
    """Whether its `command` runs in the sandbox, as one that came from a repository must."""
    include_tools: tuple[str, ...] | None = None
    """The only tools to offer, by the server's own names, in which `*` stands for any text."""
    exclude_tools: tuple[str, ...] = ()
    timeout: Annotated[float, Meta(gt=0, le=1e9)] = 120
    startup_timeout: Annotated[float, Meta(gt=0, le=1e9)] = 30
    # Other MCP clients' aliases for `url` and `type`. `__post_init__` moves their values there.
    server_url: McpUrl | None = None
    http_url: McpUrl | None = None
    transport: str | None = None
    # Accepted because other clients use them, but ignored: only the permission mode approves calls.
    description: str = ""
    auto_approve: tuple[str, ...] = ()
    always_allow: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        urls = {self.url, self.server_url, self.http_url} - {None}
        if len(urls) + (self.command is not None) != 1:
            raise ValueError("Give either `command` or `url`")
        kind = self.type or self.transport or ("http" if self.http_url else None)
        moved = {"url": next(iter(urls), None), "type": kind and kind.strip().lower()}
        for field in ("url", "type", "server_url", "http_url", "transport"):
            structs.force_setattr(self, field, moved.get(field))


@lru_cache(maxsize=1024)
def tool_name_part(name: str) -> str:
    """Spell a server's or a tool's name as it stands in `mcp__SERVER__TOOL`."""
    return re.sub(r"[^\w-]", "_", name, flags=re.ASCII)
