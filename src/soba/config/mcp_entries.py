"""Translating MCP server entries that were written for other clients.

No restriction is ever lost: Soba either honours it, or does not start that server.
"""

import re
from collections.abc import Iterator
from typing import Any

from soba.config.mcp_settings import McpServerSettings
from soba.config.setting_names import did_you_mean
from soba.config.setting_types import BOOLEAN_WORDS

# The keys in these tables are as `_fold` leaves them.
_OWN = {key.lower(): key for key in McpServerSettings.__struct_encode_fields__}
_RENAMED = {"environment": "env", "httpheaders": "headers"}
_SECONDS = {"startuptimeoutsec": "startupTimeout", "tooltimeoutsec": "timeout"}
_SWITCHES = {
    # Each has the setting that it turns on, and the value that does so.
    "disabled": ("disabled", True),
    "enabled": ("disabled", False),
    "isactive": ("disabled", False),
    "sandbox": ("sandbox", True),
    "sandboxenabled": ("sandbox", True),
}
_INCLUDING = ("includetools", "enabledtools", "allowedtools", "tools")
_EXCLUDING = ("excludetools", "disabledtools", "disallowedtools")
_HARMLESS = {
    # They describe the server, or loosen or tune the other client.
    *("description", "name", "title", "icon", "icons", "version", "gallery", "source", "comment"),
    *("autoapprove", "alwaysallow", "trust", "required", "alwaysload", "dev", "watchpaths"),
    *("supportsparalleltoolcalls", "startupreadiness", "extensionname", "isdefaultserver"),
}
_UNSUPPORTED = {
    # They restrict nothing, but the server may not work without them, so they get a warning.
    *("envfile", "envvars", "envhttpheaders", "bearertoken", "bearertokenenvvar", "oauthresource"),
    *("headershelper", "httpheadershelper", "authprovidertype", "targetaudience"),
    *("targetserviceaccount", "startuptimeoutms"),
}
_UNRESTRICTED_APPROVAL_MODES = ("auto", "approve")
_RESTRICTIVE_WORDS = (
    "tool|allow|deny|denied|block|[ie][nx]clu|enabl|disabl|activ|only|sandbox|isolat|restrict|"
    "limit|forbid|permi|polic|approv|confirm|scope|access|filter|hid|ignor|skip|list|root|path|"
    "director|network|mode|safe|secur|environment"
)


class _Unenforceable(Exception):
    """A key may restrict the server in a way that Soba cannot. The message says how."""


def translate_entries(servers: dict[str, Any], place: str) -> tuple[dict[str, Any], list[str]]:
    """Respell each entry with Soba's keys. One that cannot be honoured is disabled, with a warning.

    A refused entry stays, so that its keys are masked, and so that it still replaces a server of
    the same name in a lower layer. Keys that restrict nothing are left for validation to report.
    """
    translated, warnings = dict(servers), []
    for name, written in servers.items():
        if not isinstance(written, dict):
            continue
        entry: dict[str, Any] = {}
        problems = []
        for key, value in _split_command(written).items():
            try:
                for setting, new in _translate(str(key), value):
                    _merge(entry, setting, new)
            except _Unenforceable as problem:
                problems.append(f"`{key}` {problem}")
        if problems and not entry.get("disabled"):
            warnings.append(f"{place}: the MCP server {name} is left out. {' '.join(problems)}")
            entry["disabled"] = True
        translated[name] = entry
    return translated, warnings


def _split_command(entry: dict[str, Any]) -> dict[str, Any]:
    """Rewrite a `command` that holds its arguments too, as in OpenCode and older Zed."""
    match entry:
        case {"command": [program, *arguments]} if "args" not in entry:
            return entry | {"command": program, "args": arguments}
        case {"command": {"path": program, **rest}} if not rest.keys() & entry.keys():
            return entry | {"command": program} | {str(key): one for key, one in rest.items()}
    return entry


def _translate(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the settings that one key stands for. Raises _Unenforceable."""
    word = _fold(key)
    is_comment = key.startswith(("_", "#", "//", "$comment"))  # as people write them in JSON
    if word in _HARMLESS or is_comment or (value is None and word not in _OWN):
        if key in _OWN.values() and isinstance(value, str if key == "description" else list):
            yield key, value
    elif word in _SWITCHES:
        setting, when = _SWITCHES[word]
        if (state := BOOLEAN_WORDS.get(str(value).strip().lower())) is None:
            raise _Unenforceable("must be true or false.")
        yield setting, state == when
    elif word == "tools" and isinstance(value, dict):
        yield "excludeTools", _switched_off_tools(value)
    elif word in _INCLUDING:
        if value is not None and "*" not in (names := _tool_names(value)):
            yield "includeTools", names
    elif word in _EXCLUDING:
        yield "excludeTools", [] if value is None else _tool_names(value)
    elif word in _OWN or word in _RENAMED:
        yield _OWN.get(word) or _RENAMED[word], value
    elif word in _SECONDS:
        # Soba reads a timeout of over an hour as milliseconds.
        is_long = isinstance(value, int | float) and value > 3600
        yield _SECONDS[word], value * 1000 if is_long else value
    elif word == "defaulttoolsapprovalmode":
        _require_no_approval(value)
    elif word in ("oauth", "auth", "scopes"):
        inner = value if isinstance(value, dict) else {key: value}
        if any("scope" in _fold(name) and wanted for name, wanted in inner.items()):
            raise _Unenforceable("limits the scopes of a sign-in, which Soba cannot do.")
        if value:
            yield key, value
    elif word in _UNSUPPORTED or not _may_restrict(word, value):
        yield key, value
    else:
        hint = did_you_mean(key, [*_OWN.values(), "enabled", "enabledTools", "disabledTools"])
        raise _Unenforceable(f"is unknown, and may be a restriction. Correct or remove it.{hint}")


def _merge(entry: dict[str, Any], setting: str, value: Any) -> None:
    """Set `setting`, which another spelling may have set already. The stricter value holds."""
    if setting not in entry:
        entry[setting] = value
    elif setting in ("disabled", "sandbox"):
        entry[setting] |= value
    elif setting == "excludeTools":
        entry[setting] += value
    elif entry[setting] != value:
        raise _Unenforceable(f"disagrees with another spelling of `{setting}`. Keep one.")


def _tool_names(value: Any) -> list[str]:
    names = value.split(",") if isinstance(value, str) else value
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise _Unenforceable("must be a list of tools' names.")
    return [name.strip() for name in names if name.strip()]


def _switched_off_tools(tools: dict[str, Any]) -> list[str]:
    """Read a table of settings for each tool, as Codex has, and list the tools that are off."""
    names = []
    for name, settings in tools.items():
        match settings:
            case False | {"enabled": False} | {"disabled": True}:
                names.append(name)
            case {"approval_mode": mode, **rest} if not rest:
                _require_no_approval(mode)
            case _:
                raise _Unenforceable(
                    f"has settings for {name} that Soba lacks. "
                    "Use `includeTools` or `excludeTools`."
                )
    return names


def _require_no_approval(mode: object) -> None:
    if str(mode).strip().lower() not in _UNRESTRICTED_APPROVAL_MODES:
        raise _Unenforceable(
            'asks before calls, which Soba does only with "permissions": "ask". Remove it.'
        )


def _may_restrict(word: str, value: Any) -> bool:
    """Whether an unknown key could be a restriction: only plain text or a number is thought not."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return True
    text = _fold(str(value))
    if (text in BOOLEAN_WORDS and text != "1") or re.search(_RESTRICTIVE_WORDS, word):
        return True
    import difflib

    is_misspelt = difflib.get_close_matches(word[:100], [*_SWITCHES, *_INCLUDING, *_EXCLUDING], 1)
    return bool(is_misspelt) or text in ("readonly", "disabled", "deny", "never", "none", "ask")


def _fold(key: object) -> str:
    """Drop case and inner separators, so that `enabled_tools` and `EnabledTools` are one key."""
    return re.sub(r"(?<=[a-z0-9])[\s_-]+", "", str(key).strip().lower())
