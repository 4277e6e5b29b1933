"""Reading Codex's configuration, hooks and rules: the user's, and the repository's."""

import re
from pathlib import Path
from typing import Any

from soba.config.mcp_entries import translate_entries
from soba.config.mcp_settings import tool_name_part
from soba.config_import.codex_rules import read_rules
from soba.config_import.findings import HOOKS, SERVERS, SKILLS, Findings, Origin, ToolDenial
from soba.config_import.hooks import add_hooks
from soba.config_import.locations import codex_home, is_agent_home
from soba.config_import.other_settings import omit_folder, omit_setting
from soba.config_import.servers import add_server
from soba.config_import.source_files import SourceFiles
from soba.core.errors import ConfigError
from soba.system.files import resolve_path
from soba.system.git import folders_up_to_root

_NOTHING_TO_SAY = ("projects", "notice")  # which folders are trusted, and which tips were shown


def read_codex(findings: Findings, files: SourceFiles) -> None:
    """Add Codex's servers, hooks and rules."""
    users = _read_folder(findings, files, Origin(codex_home()), {})
    for folder in folders_up_to_root(findings.config.workspace):
        if not is_agent_home(own := folder / ".codex"):
            _read_folder(findings, files, Origin(own, folder, is_repository=True), users)


def _read_folder(
    findings: Findings, files: SourceFiles, place: Origin, users: dict[str, Any]
) -> dict[str, Any]:
    """Read a `.codex` folder, and return its config.toml. `users` is the user's own."""

    def inside(name: str) -> Origin:
        return Origin(place.path / name, place.folder, place.is_repository)

    origin = inside("config.toml")
    config = findings.table(origin, "", files.toml(origin))
    switches = [users, config] if place.is_repository else [config]
    for key, value in config.items():
        if key == "mcp_servers":
            for name, entry in findings.table(origin, key, value, SERVERS).items():
                _add_server(findings, origin, name, entry)
        elif key == "hooks":
            events = findings.table(origin, key, value, HOOKS)
            _add_hooks(
                findings, origin, {k: v for k, v in events.items() if k != "state"}, switches
            )
        elif key == "skills" and not place.is_repository:
            for skill in findings.array(origin, key, _lookup(value, "config"), SKILLS):
                if _lookup(skill, "enabled") is False:
                    path = Path(str(skill.get("path") or skill.get("name")))
                    findings.disabled_skills.add((path.parent if path.suffix else path).name)
        elif key not in _NOTHING_TO_SAY:
            omit_setting(findings, origin, key, value)
    origin = inside("hooks.json")
    _add_hooks(findings, origin, files.json(origin).get("hooks"), switches)
    read_rules(findings, files, inside("rules"))
    for name in ("agents", *(("skills", "prompts") if place.is_repository else ("plugins",))):
        omit_folder(findings, files, inside(name))
    return config


def _add_hooks(
    findings: Findings, origin: Origin, events: Any, configs: list[dict[str, Any]]
) -> None:
    """Add the hooks that none of `configs` turns off. The first of those is the user's."""
    flags = (_lookup(one, "features", name) for one in configs for name in ("hooks", "codex_hooks"))
    all_off = any(flag is False for flag in flags)
    paths = {origin.path, resolve_path(origin.path)} if events else set()

    def is_off(event: str, group: int, index: int) -> bool:
        label = re.sub(r"(?<=.)(?=[A-Z])", "_", event).lower()
        keys = (f"{path}:{label}:{group}:{index}" for path in paths)
        states = (_lookup(configs[0], "hooks", "state", key, "enabled") for key in keys)
        return all_off or any(state is False for state in states)

    add_hooks(findings, origin, events, is_off)


def _add_server(findings: Findings, origin: Origin, name: str, written: Any) -> None:
    if not isinstance(written, dict):
        add_server(findings, origin, name, written)
    elif origin.folder and not written.keys() & {"command", "url"}:
        _restrict_users_server(findings, origin, name, written)
    else:
        try:
            add_server(findings, origin, name, _respelled(written))
        except ConfigError as error:
            findings.omit(origin, f"MCP server {name}", str(error))


def _restrict_users_server(
    findings: Findings, origin: Origin, name: str, changes: dict[str, Any]
) -> None:
    """Take only the restrictions from a repository's changes to a server that it did not define."""
    what, server = f"MCP server {name}", tool_name_part(name)
    entry = translate_entries({name: changes}, "")[0][name]
    if entry.pop("disabled", False):
        findings.deny_tools(ToolDenial(origin, f"{what}: turning it off", server))
    for tool in entry.pop("excludeTools", ()):
        findings.deny_tools(ToolDenial(origin, f"{what}: turning off {tool}", f"{server}__{tool}"))
    for key in entry:
        reason = "It has no `command` or `url`, and a repository cannot change your server."
        findings.omit(origin, f"{what}: {key}", reason, restriction=key == "includeTools")


def _respelled(written: dict[str, Any]) -> dict[str, Any]:
    """Rewrite the keys that the setting `mcpServers` does not take. Raises ConfigError."""
    entry: dict[str, Any] = {"type": "http"} if "url" in written else {}
    env: dict[str, Any] = {}
    headers: dict[str, Any] = {}
    for key, value in written.items():
        match key, value:
            case "env", dict():
                env |= value
            case "env_vars", list():
                # Codex passes over a variable that is not set, where Soba would not start.
                names = (_variable(key, _lookup(one, "name") or one) for one in value)
                env = {name: f"${{{name}:-}}" for name in names} | env
            case "http_headers", dict():
                headers |= value
            case "env_http_headers", dict():
                headers |= {name: f"${{{_variable(key, one)}:-}}" for name, one in value.items()}
            case "bearer_token_env_var", _:
                headers["Authorization"] = f"Bearer ${{{_variable(key, value)}}}"
            case "bearer_token", str():
                headers["Authorization"] = f"Bearer {value}"
            case "startup_timeout_ms", int():
                entry.setdefault("startup_timeout_sec", value / 1000)
            case _:
                entry[key] = value
    return {"env": env, "headers": headers} | entry


def _variable(key: str, name: Any) -> str:
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise ConfigError(f"Its `{key}` must give the name of a variable.")
    return name


def _lookup(table: Any, *keys: str) -> Any:
    """The value under nested keys, or None if there is none."""
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table
