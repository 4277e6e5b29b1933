"""The MCP servers that an editor names for a session."""

from typing import Any

from msgspec.structs import replace

from acp import schema
from soba.config.loader import Config
from soba.config.settings import McpServer
from soba.config.validation import convert_or_raise
from soba.core.errors import ConfigError

Server = schema.HttpMcpServer | schema.SseMcpServer | schema.AcpMcpServer | schema.McpServerStdio


def with_servers(config: Config, given: list[Server]) -> Config:
    """`config` with these over the user's own. One that cannot be used is only a warning."""
    servers, warnings = dict(config.settings.mcp_servers), list(config.warnings)
    for server in given:
        place = f"The editor's MCP server `{server.name}` is left out"
        try:
            servers[server.name] = convert_or_raise(_entry(server, place), McpServer, place)
        except ConfigError as error:
            warnings.append(str(error))
    settings = replace(config.settings, mcp_servers=servers)
    return replace(config, settings=settings, warnings=tuple(warnings))


def _entry(server: Server, place: str) -> dict[str, Any]:
    if isinstance(server, schema.McpServerStdio):
        env = {variable.name: variable.value for variable in server.env}
        return {"command": server.command, "args": server.args, "env": env}
    if isinstance(server, schema.AcpMcpServer):
        raise ConfigError(f"{place}: Soba does not speak MCP over ACP.")
    headers = {header.name: header.value for header in server.headers}
    return {"type": server.type, "url": server.url, "headers": headers}
