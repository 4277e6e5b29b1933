"""Reading Claude Code's settings and MCP servers: the user's, and the repository's."""

import json
import os
import re
from pathlib import Path
from typing import Any

import msgspec

from soba.config.mcp_settings import tool_name_part
from soba.config_import.command_rules import ASK_REASON, add_bash_rule
from soba.config_import.findings import (
    ALLOWED,
    MAX_RULE_LENGTH,
    SERVERS,
    Findings,
    Origin,
    ToolDenial,
    UncopiedCommandRule,
)
from soba.config_import.hooks import add_hooks
from soba.config_import.locations import claude_home, claude_state_file, is_agent_home
from soba.config_import.other_settings import omit_folder, omit_setting
from soba.config_import.path_rules import add_read_denial
from soba.config_import.servers import add_server
from soba.config_import.source_files import SourceFiles
from soba.core.errors import ConfigError
from soba.system.files import resolve_path
from soba.system.git import folders_up_to_root, git_folder

_MAX_STATE_BYTES = 128 << 20  # older versions kept every project's history in the file
_RULE = re.compile(r"\s*([^()\s]+)(?:\((.*)\))?\s*", re.DOTALL)
_EDIT_TOOLS = ("Edit", "Write", "MultiEdit", "NotebookEdit")
_NOTHING_TO_SAY = ("enabledMcpjsonServers", "enableAllProjectMcpServers")


class _ProjectState(msgspec.Struct, rename="camel"):
    """The fields of a project in `.claude.json` that are used."""

    mcp_servers: Any = None
    disabled_mcp_servers: Any = None
    disabled_mcpjson_servers: Any = None
    allowed_tools: Any = None
    ignore_patterns: Any = None


class _State(msgspec.Struct, rename="camel"):
    mcp_servers: Any = None
    projects: dict[str, Any] = {}


def read_claude_code(findings: Findings, files: SourceFiles) -> None:
    """Add Claude Code's settings and servers. Of two with one name, the first found is used."""
    folders = folders_up_to_root(findings.config.workspace)
    _read_state(findings, files, folders)
    user = Origin(claude_home() / "settings.json")
    hooks_off = _add_settings(findings, user, files.json(user), hooks_off=False)
    for name in ("agents", "plugins", "output-styles"):
        omit_folder(findings, files, Origin(claude_home() / name))
    for folder in folders:
        origin = Origin(folder / ".mcp.json", folder, is_repository=True)
        content = findings.table(origin, "", files.json(origin))
        _add_servers(findings, origin, content.pop(SERVERS, None))
        for key in content:
            findings.omit(origin, key, "A server must be inside `mcpServers`.")
        if is_agent_home(folder / ".claude"):
            continue
        off_here = hooks_off
        for name in ("settings.local.json", "settings.json"):
            origin = Origin(folder / ".claude" / name, folder, is_repository=True)
            off_here = _add_settings(findings, origin, files.json(origin), hooks_off=off_here)
        omit_folder(findings, files, Origin(folder / ".claude/agents", folder, is_repository=True))


def _read_state(findings: Findings, files: SourceFiles, folders: list[Path]) -> None:
    """Take the servers and rules from `.claude.json`, which also holds the user's account."""
    keys = {str(folder): folder for folder in folders}
    if main := _main_work_tree(folders[-1]):
        keys.setdefault(str(main), folders[-1])

    def parse(data: bytes) -> tuple[Any, list[tuple[Path, _ProjectState]]]:
        # msgspec refuses the half characters that Claude Code leaves when it cuts a text short.
        try:
            state = msgspec.convert(json.loads(data.strip() or b"{}"), _State)
            return state.mcp_servers, [
                (folder, msgspec.convert(state.projects[key], _ProjectState))
                for key, folder in keys.items()
                if key in state.projects
            ]
        except (json.JSONDecodeError, msgspec.ValidationError) as error:
            raise ConfigError(f"It is not valid: {error}.") from None

    path = claude_state_file()
    servers, projects = files.parse(Origin(path), parse, "", _MAX_STATE_BYTES) or (None, [])
    _add_servers(findings, Origin(path), servers)
    for folder, project in projects:
        origin = Origin(path, folder)
        _add_servers(findings, origin, project.mcp_servers)
        _turn_off(findings, origin, "disabledMcpServers", project.disabled_mcp_servers)
        _turn_off(findings, origin, "disabledMcpjsonServers", project.disabled_mcpjson_servers)
        for rule in findings.array(origin, "allowedTools", project.allowed_tools, ALLOWED):
            _add_rule(findings, origin, "allow", rule)
        for pattern in findings.array(origin, "ignorePatterns", project.ignore_patterns):
            _add_rule(findings, origin, "deny", f"Read({pattern})")


def _main_work_tree(root: Path) -> Path | None:
    """The checkout that a linked work tree belongs to, under which Claude Code files it."""
    own = git_folder(root)
    if not (os.path.isfile(root / ".git") and os.path.isfile(own / "gitdir")):
        return None
    # A `.git` file can name any repository, so that one must name this folder in return.
    common = resolve_path(git_folder(root, common=True))
    try:
        with (own / "gitdir").open("rb") as file:
            named = resolve_path(own / os.fsdecode(file.read(4096).strip()))
    except (OSError, ValueError):
        return None
    is_mutual = named == root / ".git" and resolve_path(own).parent.parent == common
    return common.parent if is_mutual else None


def _add_servers(findings: Findings, origin: Origin, servers: Any) -> None:
    for name, entry in findings.table(origin, SERVERS, servers, SERVERS).items():
        # Claude Code's is in milliseconds, as Soba takes one over 3600 to be. One that is too
        # short for that is another client's.
        match entry:
            case {"timeout": int(timeout) | float(timeout)} if 1000 <= timeout <= 3600:
                entry = entry | {"timeout": timeout / 1000}
        add_server(findings, origin, name, entry)


def _add_settings(
    findings: Findings, origin: Origin, settings: dict[str, Any], *, hooks_off: bool
) -> bool:
    """Translate a settings file, and return whether hooks are turned off."""
    settings = findings.table(origin, "", settings)
    hooks_off = hooks_off or settings.get("disableAllHooks") is True
    for key, value in settings.items():
        if key == "hooks":
            add_hooks(findings, origin, value, lambda *_: hooks_off)
        elif key == "permissions":
            _add_permissions(findings, origin, findings.table(origin, key, value))
        elif key in ("disabledMcpjsonServers", "disabledMcpServers", "deniedMcpServers"):
            _turn_off(findings, origin, key, value)
        elif key == "skillOverrides" and not origin.folder:
            states = findings.table(origin, key, value).items()
            findings.disabled_skills |= {
                n for n, state in states if state not in ("on", "name-only")
            }
        elif key not in (*_NOTHING_TO_SAY, "disableAllHooks"):
            omit_setting(findings, origin, key, value)
    return hooks_off


def _turn_off(findings: Findings, origin: Origin, key: str, servers: Any) -> None:
    for entry in findings.array(origin, key, servers):
        match entry:
            case str(name) | {"serverName": str(name)}:
                only_repository = key == "disabledMcpjsonServers"
                denial = ToolDenial(origin, "", tool_name_part(name), only_repository)
                findings.deny_tools(denial)
            case _:
                reason = "Soba turns a server off only by its name."
                findings.omit(origin, f"{key} {entry}", reason, restriction=True)


def _add_permissions(findings: Findings, origin: Origin, permissions: dict[str, Any]) -> None:
    for key, value in permissions.items():
        if key in ("allow", "ask", "deny"):
            target = ALLOWED if key == "allow" else "deny"
            rules = findings.array(origin, f"permissions.{key}", value, target)
            for rule in rules:
                _add_rule(findings, origin, key, rule)
            if key != "allow" and value and not rules:
                limit = UncopiedCommandRule(origin, f"permissions.{key}", "")
                findings.command_limits.append(limit)
        else:
            omit_setting(findings, origin, f"permissions.{key}", value)


def _add_rule(findings: Findings, origin: Origin, effect: str, rule: Any) -> None:
    what, restriction = f"{effect} {rule}", effect != "allow"
    if not (isinstance(rule, str) and (found := _RULE.fullmatch(rule))):
        reason = "A rule must be text of the form Tool or Tool(pattern)."
        findings.omit(origin, what, reason, restriction=restriction)
        return
    tool, text = found[1], found[2] or ""
    if len(rule) > MAX_RULE_LENGTH:
        reason = f"It is over {MAX_RULE_LENGTH:,} characters long, the limit."
        if restriction:
            findings.command_limits.append(UncopiedCommandRule(origin, f"{what[:60]}…", ""))
    elif tool == "Bash" or (restriction and tool == "*"):
        add_bash_rule(findings, origin, effect, rule, text)
        return
    elif effect == "ask":
        reason = ASK_REASON
    elif effect == "allow":
        reason = "Only rules for commands are copied. Your permission mode decides the rest."
    elif tool == "Read" and text:
        add_read_denial(findings, origin, rule, re.sub(r"\\([()])", r"\1", text.strip()))
        return
    elif tool.startswith("mcp__"):
        findings.deny_tools(ToolDenial(origin, what, tool.removeprefix("mcp__")))
        return
    elif tool in _EDIT_TOOLS:
        reason = "Soba has no read-only paths. Adding one to `denyPaths` also stops reading it."
    else:
        if tool == "Skill" and not origin.folder:
            findings.disabled_skills.add(re.split(r"[ :]\*", text)[0] or "*")
        reason = "Soba has no rule for this tool. A PreToolUse hook can block its calls."
    findings.omit(origin, what, reason, restriction=restriction)
