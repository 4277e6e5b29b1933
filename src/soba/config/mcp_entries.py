"""Translating MCP server entries that were written for other clients.

No restriction is ever lost: Soba either honours it, or does not start that server.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from soba.config.mcp_settings import McpServerSettings
from soba.config.setting_names import did_you_mean
from soba.config.setting_types import BOOLEAN_WORDS

# The keys in these tables are as `_fold` leaves them.
_OWN = {key.lower(): key for key in McpServerSettings.__struct_encode_fields__}
_RENAMED = _OWN | {"environment": "env", "httpheaders": "headers"}
_RENAMED |= {"startuptimeoutsec": "startupTimeout", "tooltimeoutsec": "timeout"}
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
# These patterns are searched for in an unknown key.
_DESCRIPTIVE = (
    "timeout|interval|delay|retry|retries|reconnect|restart|keepalive|debug|verbose|^log|^icon|"
    "^meta|^tags$|^keywords$|^shell$|token$|key$"
)
_WITHHOLDING = "deny|denied|block|blacklist|exclu|disabl|forbid|hid|ignor|skip|omit|only|^off|paus"
_RESTRICTIVE = (
    f"{_WITHHOLDING}|tool|allow|whitelist|inclu|enabl|activ|sandbox|isolat|restrict|limit|permi|"
    "polic|approv|confirm|^ask|scope|access|filter|root|paths|directories|folders|network|safe|"
    "secur|environmentid|experimentalenvironment"
)
_RESTRICTIVE_VALUES = ("readonly", "disabled", "inactive", "deny", "never", "ask")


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
        written = _split_command(written)
        for key, value in written.items():
            try:
                for setting, new in _translate(str(key), value, {*written, *entry}):
                    _merge(entry, setting, new)
            except _Unenforceable as problem:
                problems.append(f"`{key}` {problem}")
        if problems and not entry.get("disabled"):
            reason = " ".join(problems)
            warnings.append(f"{place}: the MCP server {name} is left out. {reason}")
            entry |= {"disabled": True, "disabledReason": reason}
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


def _translate(key: str, value: Any, present: set[str]) -> Iterator[tuple[str, Any]]:
    """Yield the settings that one key stands for, among those `present`. Raises _Unenforceable."""
    word = _fold(key)
    is_comment = key.startswith(("_", "#", "//", "$comment"))  # as people write them in JSON
    if word in _HARMLESS or is_comment or value is None:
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
        if "*" not in (names := _tool_names(value)):
            yield "includeTools", names
    elif word in _EXCLUDING:
        yield "excludeTools", _tool_names(value)
    elif key in _OWN.values():
        yield key, value
    elif (setting := _RENAMED.get(word, "")) and setting not in present and _fits(setting, value):
        # Soba reads a timeout of over an hour as milliseconds.
        is_long = word.endswith("sec") and float(value) > 3600
        yield setting, float(value) * 1000 if is_long else value
    elif word == "defaulttoolsapprovalmode":
        _require_no_approval(value)
    elif word in ("oauth", "auth", "scopes"):
        inner = value if isinstance(value, dict) else {key: value}
        if any("scope" in _fold(name) and wanted for name, wanted in inner.items()):
            raise _Unenforceable("limits the scopes of a sign-in, which Soba cannot do.")
        if value:
            yield key, value
    elif word in _UNSUPPORTED or not _may_restrict(key, value):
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


def _may_restrict(key: object, value: Any) -> bool:
    """Whether an unknown key could be a restriction, by its name or by what it holds."""
    word = _fold(key)
    state = BOOLEAN_WORDS.get(str(value).strip().lower())
    is_descriptive = re.search(_DESCRIPTIVE, word) and not re.search("tools|allow|deny|only", word)
    if value is None or is_descriptive:
        return False
    if re.search(_WITHHOLDING, word):
        # An empty list of the only things to allow is the strictest of all.
        return state is not False and (bool(value) or "only" in word)
    if state is False or re.search(_RESTRICTIVE, word):
        return True
    import difflib

    known = [*_SWITCHES, *_INCLUDING, *_EXCLUDING]
    return bool(difflib.get_close_matches(word[:100], known, 1, 0.75)) or _holds_restriction(value)


def _holds_restriction(value: Any) -> bool:
    if isinstance(value, dict):
        return any(_may_restrict(key, inner) for key, inner in value.items())
    if isinstance(value, list | tuple):
        return any(map(_holds_restriction, value))
    return _fold(value).lstrip("-") in _RESTRICTIVE_VALUES


def _fits(setting: str, value: Any) -> bool:
    """Whether `value` is valid for a setting."""
    fields = msgspec.structs.fields(McpServerSettings)
    try:
        msgspec.convert(
            value, next(f.type for f in fields if f.encode_name == setting), strict=False
        )
    except msgspec.ValidationError:
        return False
    return True


def _fold(key: object) -> str:
    """Drop case and inner separators, so that `enabled_tools` and `EnabledTools` are one key."""
    return re.sub(r"(?<=[a-z0-9])[\s_-]+", "", str(key).strip().lower())
