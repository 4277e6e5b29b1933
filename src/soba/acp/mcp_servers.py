"""The MCP servers that an editor names for a session."""

from typing import Any

from acp import schema
from msgspec.structs import replace

from soba.config.loader import Config
from soba.config.mcp_settings import McpServerSettings
from soba.config.validation import convert_or_raise
from soba.core.errors import ConfigError

EditorMcpServer = (
    schema.HttpMcpServer | schema.SseMcpServer | schema.AcpMcpServer | schema.McpServerStdio
)


def with_editor_servers(config: Config, given: list[EditorMcpServer]) -> Config:
    """Return `config` with the editor's servers added, replacing any of the same name.

    A server that cannot be used is left out, with a warning.
    """
    servers, warnings = dict(config.settings.mcp_servers), list(config.warnings)
    for server in given:
        error_prefix = f"The editor's MCP server `{server.name}` is left out"
        try:
            servers[server.name] = convert_or_raise(
                _settings_entry(server, error_prefix), McpServerSettings, error_prefix
            )
        except ConfigError as error:
            warnings.append(str(error))
    settings = replace(config.settings, mcp_servers=servers)
    return replace(config, settings=settings, warnings=tuple(warnings))


def _settings_entry(server: EditorMcpServer, error_prefix: str) -> dict[str, Any]:
    if isinstance(server, schema.McpServerStdio):
        env = {variable.name: variable.value for variable in server.env}
        return {"command": server.command, "args": server.args, "env": env}
    if isinstance(server, schema.AcpMcpServer):
        raise ConfigError(f"{error_prefix}: Soba does not speak MCP over ACP.")
    headers = {header.name: header.value for header in server.headers}
    return {"type": server.type, "url": server.url, "headers": headers}
