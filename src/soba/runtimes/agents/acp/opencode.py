"""The preset for opencode."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from soba.core.errors import ModelError
from soba.runtimes.agents.acp.agent import AcpAgent, Launch, LaunchOptions
from soba.runtimes.agents.acp.calls import MCP_SERVER_NAME, AcpCall
from soba.runtimes.agents.driver import AgentExecutable

_CONFIG_VARIABLE = "OPENCODE_CONFIG_CONTENT"
_FIXED_VARIABLES = {
    "OPENCODE_DISABLE_PROJECT_CONFIG": "1",
    "OPENCODE_DISABLE_EXTERNAL_SKILLS": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
}
_FIXED_CONFIG = {
    "default_agent": "soba",
    # Both run programs that the project holds, such as `vendor/bin/pint`.
    "formatter": False,
    "lsp": False,
    "snapshot": False,
    "share": "disabled",
}
_EXPERIMENTAL = {
    "continue_loop_on_deny": True,
    "mcp_timeout": 1_728_000_000,  # Soba's tools keep their own, and may wait for a person
}
_PERMISSIONS = {
    "read": ("read",),
    "search": ("grep", "glob"),
    "edit": ("edit",),
    "write": ("edit",),
    "bash": ("bash",),
    "web_fetch": ("webfetch",),
    "web_search": ("websearch",),
    "plan": ("todowrite",),
}
_INSTRUCTION_FILES = ("AGENTS.md", "CLAUDE.md", "CONTEXT.md")
_CONFIG_FILES = ("opencode.json", "opencode.jsonc")
# The keys that import code or clone a repository. An escape could spell one of them.
_ACTIVE_KEY = rb'"(?:plugins?|references?)"|\\u00[0-7]'
_MAX_CONFIG_BYTES = 1_000_000


class Opencode(AcpAgent):
    """opencode, made to ask about every call, and kept from the project's configuration."""

    install_command = "npm install -g opencode-ai"
    native_tools = ("read", "grep", "glob", "edit", "write", "bash", "webfetch", "todowrite")
    uses_command_gate = True
    asks_before_describing = True

    def launch(self, program: AgentExecutable, options: LaunchOptions) -> Launch:
        """Give it an agent of Soba's, whose permissions outrank those in the user's settings."""
        # With "ask", a path outside the workspace is asked about twice. With "allow", an edit
        # that does not match fails before it is asked about, which shows what a file holds.
        outside = "deny" if options.confined else "allow"
        # The last rule that matches wins.
        permission = {"*": "deny", "external_directory": outside, f"{MCP_SERVER_NAME}_*": "ask"}
        permission |= {name: "ask" for tool in options.tools for name in _PERMISSIONS[tool]}
        agents = {"soba": {"mode": "primary", "permission": permission}, "title": {"disable": True}}
        config = _users_config(program) | _FIXED_CONFIG | {"agent": agents}
        config["experimental"] = _EXPERIMENTAL
        variables = _FIXED_VARIABLES | {
            # It serves all that it can do on a port of localhost.
            "OPENCODE_SERVER_PASSWORD": os.urandom(24).hex(),
        }
        if options.shell:
            config["shell"] = str(options.shell)
            timeout = str(options.command_timeout_ms)
            variables["OPENCODE_EXPERIMENTAL_BASH_DEFAULT_TIMEOUT_MS"] = timeout
        variables[_CONFIG_VARIABLE] = json.dumps(config)
        return Launch(self._with_arguments("acp"), variables)

    def is_signed_out(self, program: AgentExecutable, models: Sequence[str]) -> bool:
        """Whether it has no provider, in which case it would send the task to its free models."""
        environment = program.environment
        data = environment.get("XDG_DATA_HOME") or "~/.local/share"
        has_login = Path(data, "opencode/auth.json").expanduser().exists()
        has_other = any(not model.startswith("opencode/") for model in models)
        return not (has_other or has_login or environment.get("OPENCODE_API_KEY"))

    def why_workspace_is_unsafe(self, root: Path) -> str | None:
        """Find the project's plugins, which one of opencode's two loaders imports in any case."""
        for folder in (root, *root.parents):
            if folder != Path.home().resolve() and (found := _find_active_file(folder)):
                return (
                    f"opencode may load {found}, which can run a program, and it has no switch "
                    "that stops this. Move the file away, or use another runtime."
                )
        return None

    def loads(self, path: Path) -> bool:
        """Whether `path` is among a project's opencode files."""
        return path.name.lower() in _CONFIG_FILES or ".opencode" in map(str.lower, path.parts)

    def also_reads(self, call: AcpCall, root: Path) -> list[str]:
        """The subfolders' instructions, which it adds to a file's text even if they are links."""
        named = [root / path for path in call.paths if call.kind == "read"]
        files = {
            Path(tidy(path)) for path in named for tidy in (os.path.normpath, os.path.realpath)
        }
        folders = {folder for file in files for folder in file.parents if root in folder.parents}
        found = (str(folder / name) for folder in folders for name in _INSTRUCTION_FILES)
        return sorted(filter(os.path.exists, found))


def _users_config(program: AgentExecutable) -> dict[str, Any]:
    try:
        return dict(json.loads(program.environment.get(_CONFIG_VARIABLE) or "{}"))
    except (ValueError, TypeError) as error:
        raise ModelError("config", f"{_CONFIG_VARIABLE} must be a JSON object.") from error


def _find_active_file(folder: Path) -> Path | None:
    own = folder / ".opencode"
    plugins = (path for name in ("plugin", "plugins") for path in (own / name).glob("*.[jt]s"))
    configs = (holder / name for holder in (folder, own) for name in _CONFIG_FILES)
    return next(plugins, None) or next(filter(_may_be_active, configs), None)


def _may_be_active(config: Path) -> bool:
    try:
        if not config.is_file() or config.stat().st_size > _MAX_CONFIG_BYTES:
            return config.exists()
        # Without its zero bytes, UTF-16 reads as ASCII.
        return bool(re.search(_ACTIVE_KEY, config.read_bytes().replace(b"\0", b"")))
    except OSError:  # opencode cannot read it either
        return False
