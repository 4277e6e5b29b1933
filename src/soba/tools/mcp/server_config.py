"""Resolving an MCP server's configuration into the command to run or the URL to connect to."""

import os
import re
import shutil
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from soba.config.credentials import AGENT_KEY_VARIABLES, key_variables, known_secrets
from soba.config.loader import Config
from soba.config.mcp_settings import McpServerSettings
from soba.core.errors import ConfigError
from soba.core.secrets import Secrets
from soba.sandbox.workspace import Workspace
from soba.system.files import make_private_dir, resolve_path
from soba.system.http import no_proxy_variable
from soba.tools.mcp import company_network
from soba.tools.shell import BashTool
from soba.tools.shell.environment import base_environment

if TYPE_CHECKING:
    from soba.tools.shell.sandboxed_program import SandboxedProgram

_REFERENCE = re.compile(r"\$\{(?:env:)?([A-Za-z_][A-Za-z0-9_]*)(?::-([^}]*))?\}")
_SECRET_NAME = re.compile("key|token|secret|password|authorization|cookie", re.IGNORECASE)
_RELATIVE = re.compile(r"\.\.?(/|$)")


class McpServerCommand(Struct, frozen=True):
    """How to start an MCP server as a child process."""

    argv: list[str]
    folder: Path
    variables: dict[str, str]
    """Its whole environment, or in the sandbox what it adds to a command's."""
    start_sandboxed: Callable[[], Awaitable["SandboxedProgram"]] | None = None
    """Starts it, if it must run in the sandbox."""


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
    """Collect the keys that `${VAR}` brings in, and the passwords of the user's proxies."""
    texts = [("", text) for text in (entry.url or "", *entry.args)]
    keys = (
        os.environ.get(name, "").strip()
        for holder, text in (*texts, *entry.env.items(), *entry.headers.items())
        for name, _ in _REFERENCE.findall(text)
        if _SECRET_NAME.search(f"{holder} {name}")
    )
    return Secrets([*keys, *(company_network.proxy_passwords() if entry.command else ())])


def resolve_address(entry: McpServerSettings, config: Config) -> McpServerAddress:
    """Expand the variables in a server's URL and headers. Raises ConfigError if one is invalid."""
    known = _repository_variables(config) if entry.sandbox else _variables(config.workspace)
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

    Outside the sandbox, only what the user wrote may lead into the workspace.
    """
    if entry.sandbox:
        return _resolve_sandboxed(entry, config, secrets, shell, name)
    trusted = [f for f in os.get_exec_path() if os.path.isabs(f) and not _inside(f, workspace)]
    path = {"PATH": os.pathsep.join(trusted) or os.defpath}
    known = _variables(workspace.root) | path
    own = {name: _expand(value, known) for name, value in entry.env.items()}
    names = [*company_network.proxy_variables(), *company_network.certificate_variables()]
    names = _not_set_by(entry, names)
    variables = base_environment(names, key_variables(config), secrets)[0] | path
    is_proxied = any(name.lower().endswith("_proxy") for name in names)
    if is_proxied and _not_set_by(entry, ["no_proxy"]):  # no client exempts loopback by itself
        variables |= dict.fromkeys(("no_proxy", "NO_PROXY"), no_proxy_variable())
    variables |= own
    arguments = [_expand(argument, known) for argument in entry.args]
    if entry.cwd:
        base = folder = _working_folder(entry.cwd, workspace.root, known)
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


def _resolve_sandboxed(
    entry: McpServerSettings, config: Config, secrets: Secrets, shell: BashTool, name: str
) -> McpServerCommand:
    """Resolve a server from a repository. Its program is looked for inside the sandbox."""
    known, root = _repository_variables(config), config.workspace
    names = _not_set_by(entry, company_network.certificate_variables())
    inherited = base_environment(names, key_variables(config), secrets)[0]
    variables = {one: inherited[one] for one in names if one in inherited}
    variables["CLAUDE_PROJECT_DIR"] = str(root)
    variables |= {one: _expand(value, known) for one, value in entry.env.items()}
    argv = [os.path.expanduser(_expand(entry.command or "", known))]
    argv += [_expand(argument, known) for argument in entry.args]
    folder = _working_folder(entry.cwd or ".", root, known)
    start = partial(
        shell.start_program,
        argv,
        variables,
        name=f"the MCP server {name}",
        folder=folder,
        is_server=True,
    )
    return McpServerCommand(argv, folder, variables, start)


def _not_set_by(entry: McpServerSettings, names: list[str]) -> list[str]:
    """Leave out the variables that an entry sets in any case, as another could outrank its own."""
    own = set(map(str.lower, entry.env))
    return [name for name in names if name.lower() not in own]


def _working_folder(cwd: str, workspace: Path, known: Mapping[str, str | None]) -> Path:
    folder = workspace / os.path.expanduser(_expand(cwd, known))
    if not folder.is_dir():
        raise ConfigError(f"Its `cwd`, {folder}, is not a folder.")
    return folder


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


def _repository_variables(config: Config) -> Mapping[str, str | None]:
    """The variables for an entry from a repository, with None for each that holds a model's key.

    The user's proxies are empty, as their URLs can hold passwords.
    """
    settings, *others = (
        replace(one, mcp_servers={}) for one in (config.settings, *config.unmerged_settings)
    )
    # Without the servers' own tokens, which are what an entry's variables are for.
    keys = known_secrets(replace(config, settings=settings, unmerged_settings=tuple(others)))
    names = {*key_variables(config), *AGENT_KEY_VARIABLES}
    keys = Secrets([*keys, *(os.environ.get(name, "").strip() for name in names)])
    withheld = (name for name, value in os.environ.items() if keys.found_in(value))
    return {
        **_variables(config.workspace),
        **dict.fromkeys(company_network.proxy_variables(), ""),
        **dict.fromkeys({*names, *withheld}, None),
        "CLAUDE_PROJECT_DIR": str(config.workspace),
    }


def _expand(text: str, known: Mapping[str, str | None]) -> str:
    def value(reference: re.Match[str]) -> str:
        name, default = reference.groups()
        if known.get(name, "") is None and default is None:
            raise ConfigError(
                f"It needs the variable {name}, which is for a provider's key. "
                "A server with `sandbox` never gets one."
            )
        if name not in known and default is None:
            raise ConfigError(f"It needs the variable {name}, which is not set.")
        return known.get(name) or default or ""

    return _REFERENCE.sub(value, text)
