"""Resolving an MCP server's configuration into the command to run or the URL to connect to."""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from soba.config.credentials import key_variables
from soba.config.loader import Config
from soba.config.mcp_settings import McpServerSettings
from soba.core.errors import ConfigError
from soba.core.secrets import Secrets
from soba.sandbox.workspace import Workspace
from soba.system.files import make_private_dir, resolve_path
from soba.tools.shell import BashTool
from soba.tools.shell.environment import base_environment

_REFERENCE = re.compile(r"\$\{(?:env:)?([A-Za-z_][A-Za-z0-9_]*)(?::-([^}]*))?\}")
_SECRET_NAME = re.compile("key|token|secret|password|authorization|cookie", re.IGNORECASE)
_RELATIVE = re.compile(r"\.\.?(/|$)")


class McpServerCommand(Struct, frozen=True):
    """How to start an MCP server as a child process."""

    argv: list[str]
    folder: Path
    variables: dict[str, str]


class McpServerAddress(Struct, frozen=True):
    """How to reach an MCP server over HTTP."""

    url: str
    headers: dict[str, str]
    legacy: bool
    """Whether the server speaks HTTP+SSE, which came before Streamable HTTP."""

    @property
    def has_credentials(self) -> bool:
        """Whether an Authorization header or the URL holds credentials, so OAuth is not used."""
        named = "authorization" in map(str.lower, self.headers)
        return named or bool(re.match(r"\w+://[^/?#]*@", self.url))


def timeout_seconds(value: float) -> float:
    """Convert a configured timeout to seconds.

    Other clients' files use either unit, so a value of over an hour is taken as milliseconds.
    """
    return value / 1000 if value > 3600 else value


def expanded_secrets(entry: McpServerSettings) -> Secrets:
    """Collect the keys that `${VAR}` brings in, which the configuration alone does not show."""
    texts = [("", text) for text in (entry.url or "", *entry.args)]
    return Secrets(
        os.environ.get(name, "").strip()
        for holder, text in (*texts, *entry.env.items(), *entry.headers.items())
        for name, _ in _REFERENCE.findall(text)
        if _SECRET_NAME.search(f"{holder} {name}")
    )


def resolve_address(entry: McpServerSettings, workspace: Path) -> McpServerAddress:
    """Expand the variables in a server's URL and headers. Raises ConfigError if one is invalid."""
    known = _variables(workspace)
    url = _expand(entry.url or "", known)
    if not re.match(r"https?://[^\s/?#]+\S*$", url):
        raise ConfigError("Its `url` is not an http:// or https:// URL once variables are put in.")
    legacy = entry.type == "sse" if entry.type else url.partition("?")[0].endswith("/sse")
    headers = {name: _expand(value, known).strip() for name, value in entry.headers.items()}
    for name, value in headers.items():
        if not (value.isascii() and value.isprintable()):
            raise ConfigError(f"Its header {name} must be one line of ASCII.")
    return McpServerAddress(url, headers, legacy)


def resolve_command(
    entry: McpServerSettings,
    config: Config,
    workspace: Workspace,
    secrets: Secrets,
    shell: BashTool,
    name: str,
) -> McpServerCommand:
    """Resolve a server's command line, working folder and environment.

    A server runs outside the sandbox, so only what the user wrote may lead into the workspace.
    """
    trusted = [f for f in os.get_exec_path() if os.path.isabs(f) and not _inside(f, workspace)]
    path = {"PATH": os.pathsep.join(trusted) or os.defpath}
    known = _variables(workspace.root) | path
    variables = base_environment((), key_variables(config), secrets)[0] | path
    variables |= {name: _expand(value, known) for name, value in entry.env.items()}
    arguments = [_expand(argument, known) for argument in entry.args]
    if entry.cwd:
        base = folder = workspace.root / os.path.expanduser(_expand(entry.cwd, known))
        if not folder.is_dir():
            raise ConfigError(f"Its `cwd`, {folder}, is not a folder.")
    else:
        base, folder = workspace.root, _default_working_folder(config, workspace)
        arguments = [str(base / one) if _RELATIVE.match(one) else one for one in arguments]
    command = os.path.expanduser(_expand(entry.command or "", known))
    found = (
        str(base / command)
        if "/" in command
        else _find_program(command, variables["PATH"], workspace)
    )
    return McpServerCommand([found, *arguments], folder, variables)


def _default_working_folder(config: Config, workspace: Workspace) -> Path:
    """Return a folder outside the workspace for a server to run in.

    `python -m` looks for code in the working directory, and `npx` in its parents too.
    """
    folder = config.home.state / "mcp"
    if _inside(folder, workspace):
        return Path("/")
    make_private_dir(folder)
    return folder


def _find_program(command: str, path: str, workspace: Workspace) -> str:
    for folder in filter(os.path.isabs, path.split(os.pathsep)):
        found = shutil.which(command, path=folder)
        # A folder of the workspace is here only by the entry's own PATH. A link into it is not.
        if found and (_inside(folder, workspace) or not _inside(found, workspace)):
            return found
    raise ConfigError(
        f"There is no `{command}` on PATH outside the workspace. Install it, or give its full path."
    )


def _inside(path: str | Path, workspace: Workspace) -> bool:
    forms = (Path(os.path.normpath(path)), resolve_path(path))
    return any(form.is_relative_to(folder) for form in forms for folder in workspace.folders)


def _variables(workspace: Path) -> dict[str, str]:
    return {**os.environ, "workspaceFolder": str(workspace), "userHome": os.path.expanduser("~")}


def _expand(text: str, known: Mapping[str, str]) -> str:
    def value(reference: re.Match[str]) -> str:
        name, default = reference.groups()
        if name not in known and default is None:
            raise ConfigError(f"It needs the variable {name}, which is not set.")
        return known.get(name) or default or ""

    return _REFERENCE.sub(value, text)
