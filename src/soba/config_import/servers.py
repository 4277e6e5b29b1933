"""Translating MCP server entries, and applying the rules that turn servers and tools off."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

import msgspec
from msgspec.structs import replace

from soba.config.mcp_settings import McpServerSettings, tool_name_part
from soba.config.validation import validate_settings
from soba.config_import.findings import SERVERS, Findings, ImportItem, Origin, ToolDenial
from soba.config_import.project_code import server_runs_project_code
from soba.config_import.variables import provider_key_refusal, referenced_variables
from soba.core.errors import ConfigError

_WITHOUT_EFFECT = ("description", "autoApprove", "alwaysAllow")
_PROJECT_FOLDER = re.compile(r"\$\{CLAUDE_PROJECT_DIR(:-[^}]{0,999})?\}")


def add_server(findings: Findings, origin: Origin, name: str, written: Any) -> None:
    """Translate one entry, in any spelling that the setting `mcpServers` takes."""
    try:
        entry, cautions = _validated(name, written)
    except ConfigError as error:
        findings.omit(origin, f"MCP server {name}", str(error))
        findings.items.append(ImportItem(SERVERS, name, None, origin, only_keep=True))
        return
    workspace = findings.config.workspace
    above = str(origin.folder) if origin.folder not in (None, workspace) else ""
    entry = _with_project_folder(entry, above or "${workspaceFolder}")
    if origin.is_repository:
        uses = list(_variable_uses(entry))
        if refusal := provider_key_refusal([variable for variable, _ in uses], findings.config):
            findings.omit(origin, f"MCP server {name}", refusal)
            return
        cautions += [f"It gives your variable {variable} to {place}." for variable, place in uses]
        entry["sandbox"] = True
    elif "command" in entry and not entry.get("sandbox"):
        words = [entry["command"], *entry.get("args", ())]
        verdict = server_runs_project_code(words, entry.get("cwd"), origin.folder)
        if verdict == "yes":
            entry["sandbox"] = True
            cautions.append(
                "It runs the project's code, which the model can edit. So it gets the sandbox."
            )
        elif verdict == "maybe":
            cautions.append(
                "It runs outside the sandbox, and may run the project's code, which the model "
                'can edit. To confine it, add "sandbox": true.'
            )
    if above and "command" in entry and entry.get("sandbox"):
        cwd = entry.get("cwd", "")
        entry["cwd"] = cwd if cwd.startswith(("/", "~", "$")) else f"{above}/{cwd}".rstrip("/")
    findings.add(SERVERS, name, entry, origin, *cautions)


def restricted(item: ImportItem, denials: Iterable[ToolDenial]) -> ImportItem:
    """Apply to a server those of `denials` that are about it."""
    entry = dict(item.value)
    for denial in denials:
        if (tool := denied_tools(denial, item)) == "*":
            entry["disabled"] = True
        elif tool and tool not in entry.get("excludeTools", ()):
            entry["excludeTools"] = [*entry.get("excludeTools", ()), tool]
    return replace(item, value=entry)


def denied_tools(denial: ToolDenial, server: ImportItem) -> str:
    """The pattern of a server's tools that `denial` is about: `*` for all, or empty for none."""
    if denial.only_repository and not server.origin.is_repository:
        return ""
    name = tool_name_part(server.name)
    if denial.pattern.startswith(f"{name}__"):
        return denial.pattern.removeprefix(f"{name}__") or "*"
    servers, _, tools = denial.pattern.partition("__")
    return (tools or "*") if denial.pattern == name or fnmatchcase(name, servers) else ""


def _validated(name: str, written: Any) -> tuple[dict[str, Any], list[str]]:
    """Return an entry in its shortest form, and cautions. Raises ConfigError."""
    if not (isinstance(written, dict) and name.strip()):
        raise ConfigError("A server needs a name, and an object of settings.")
    given = {key: value for key, value in written.items() if value is not None}
    place = "It is not valid"
    values, warnings = validate_settings({SERVERS: {name: given}}, place)
    settings = msgspec.convert(values[SERVERS][name], McpServerSettings)
    encoded: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(settings))
    entry = {key: value for key, value in encoded.items() if key not in _WITHOUT_EFFECT}
    if "command" in entry:
        entry.pop("type", None)
    # The copy lacks the keys that the warnings are about, so there is nothing to remove.
    cautions = [re.sub(rf"^{place}: (.*? is left out\. )?| Remove it\.", "", w) for w in warnings]
    cautions = [caution[:1].upper() + caution[1:] for caution in cautions]
    if cautions and settings.disabled:
        cautions.append('It is added with "disabled": true. To use it anyway, take that out.')
    return {key: value for key, value in entry.items() if value or key == "includeTools"}, cautions


def _with_project_folder(value: Any, folder: str) -> Any:
    if isinstance(value, dict):
        return {key: _with_project_folder(inner, folder) for key, inner in value.items()}
    if isinstance(value, list):
        return [_with_project_folder(inner, folder) for inner in value]
    return _PROJECT_FOLDER.sub(lambda _: folder, value) if isinstance(value, str) else value


def _variable_uses(entry: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each variable that an entry refers to, and where its value would go."""
    host = re.split(r"[/?#]", entry.get("url", "").split("://", 1)[-1])[0].rpartition("@")[2]
    receiver = host or "this program"
    texts = [(f"its {key}", entry.get(key, "")) for key in ("url", "command", "cwd")]
    texts += [("an argument", argument) for argument in entry.get("args", ())]
    texts += [(f"the header {key}", text) for key, text in entry.get("headers", {}).items()]
    texts += [(f"the variable {key}", text) for key, text in entry.get("env", {}).items()]
    for place, text in texts:
        yield from ((name, f"{receiver}, in {place}") for name in referenced_variables(text))
