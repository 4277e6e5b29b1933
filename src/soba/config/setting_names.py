"""The names that a setting goes by: in a file, in the environment and on the command line."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, get_args

import msgspec
from msgspec import Struct

from soba.config.hook_settings import HookSettings
from soba.config.setting_types import BOOLEAN_WORDS, DOTTED_THOUSANDS
from soba.config.settings import (
    CompactionSettings,
    NetworkSettings,
    ProviderRegistry,
    Settings,
    ToolLimits,
)
from soba.core.models import Effort

SECTIONS = {
    "limits": ToolLimits,
    "compaction": CompactionSettings,
    "registry": ProviderRegistry,
    "network": NetworkSettings,
    "hooks": HookSettings,
}
"""The objects whose fields are settings of their own, with dotted names."""

ALIASES = {
    "baseURL": "baseUrl",
    "maxAgentIterations": "maxTurns",
    "registry.activeProvider": "provider",
}
"""Maps each alias of a setting to its canonical name."""

REASONING_WORDS = ("default", *get_args(Effort), "on", "off")


class CliOption(Struct, frozen=True):
    """A setting's environment variable and command-line flags.

    A flag with a `const` takes no value, and sets that one.
    """

    key: str
    variable: str | None
    flags: tuple[str, ...] = ()
    value: str = "N"
    """The placeholder for the value in `--help`."""
    help: str = ""
    const: bool | None = None


# fmt: off
OPTIONS = (
    CliOption("model", "SOBA_MODEL", ("-m", "--model"), "ID",
              "provider/id, or an id on the provider"),
    CliOption("provider", "SOBA_PROVIDER", ("--provider",), "ID", "who serves the model"),
    CliOption("runtime", "SOBA_RUNTIME", ("--runtime",), "ID", "claude-code, codex, or a provider"),
    CliOption("baseUrl", "SOBA_BASE_URL", ("--base-url",), "URL",
              "the provider's address; alone, any Chat Completions endpoint"),
    CliOption("apiKey", "SOBA_API_KEY", ("-k", "--api-key"), "KEY",
              "the provider's key; `soba login` keeps it out of your shell's history"),
    CliOption("permissions", "SOBA_PERMISSIONS", ("--permissions",), "MODE",
              "read-only, ask, auto (the default) or full"),
    CliOption("reasoning", "SOBA_REASONING", ("--reasoning",), "LEVEL",
              f"{', '.join(REASONING_WORDS)}, or a number of tokens"),
    CliOption("temperature", "SOBA_TEMPERATURE", ("--temperature",), "T", "0 to 2"),
    CliOption("contextWindow", "SOBA_CONTEXT_WINDOW", ("--context-window",),
              help="the model's window, in tokens"),
    CliOption("maxOutputTokens", "SOBA_MAX_OUTPUT_TOKENS", ("--max-output-tokens",),
              help="tokens in one reply"),
    CliOption("maxCompletionTokens", "SOBA_MAX_COMPLETION_TOKENS", ("--max-completion-tokens",),
              help="tokens in one reply with its reasoning"),
    CliOption("maxTurns", "SOBA_MAX_TURNS", ("--max-turns", "--max-agent-iterations"),
              help="turns in a run; 0 is unlimited"),
    CliOption("maxStalledIterations", "SOBA_MAX_STALLED_ITERATIONS", ("--max-stalled-iterations",),
              help="turns in a row without progress"),
    CliOption("maxRunMinutes", "SOBA_MAX_RUN_MINUTES", ("--max-run-minutes",),
              help="minutes in a run"),
    CliOption("maxCost", "SOBA_MAX_COST", ("--max-cost",), "USD", "dollars in a run"),
    CliOption("idleTimeoutSeconds", "SOBA_IDLE_TIMEOUT_SECONDS"),
    CliOption("bashMaxTimeoutSeconds", "SOBA_BASH_MAX_TIMEOUT_SECONDS",
              ("--bash-max-timeout-seconds",), help="seconds for any one command"),
    CliOption("compaction.auto", "SOBA_AUTO_COMPACT", ("--no-auto-compact",),
              help="compact only when the window is full", const=False),
    CliOption("sessionDir", "SOBA_SESSION_DIR"),
    CliOption("logging", "SOBA_LOGGING"),
    CliOption("lang", "SOBA_LANG", ("--lang",), "LANG", "en, ru or zh"),
    CliOption("theme", "SOBA_THEME", ("--theme",), "NAME",
              "graphite, forest, paper or highContrast"),
    CliOption("autoUpdate", None, ("--no-update",), help="do not check for updates", const=False),
)
# fmt: on


def flatten(values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each setting in a file's nested object as its dotted name and its value."""
    for key, value in values.items():
        if key in SECTIONS and isinstance(value, dict):
            yield from ((f"{key}.{field}", inner) for field, inner in value.items())
        else:
            yield key, value


def assign(values: dict[str, Any], key: str, value: Any) -> None:
    """Set one dotted `key` in a file's object."""
    section, dot, field = key.partition(".")
    if not dot:
        values[key] = value
    elif isinstance(values.get(section), dict):
        values[section] = values[section] | {field: value}
    else:
        values[section] = {field: value}


def dotted_values(settings: Settings) -> dict[str, Any]:
    """Map every setting's dotted name to its value, as JSON types."""
    return dict(flatten(msgspec.json.decode(msgspec.json.encode(settings))))


DEFAULTS = dotted_values(Settings())

_TEXT_KEYS = {"model", "provider", "runtime", "baseUrl", "apiKey", "sessionDir"}
_TEXT_KEYS |= {"registry.activeModelId", "checkCommand"}


def parse_setting(key: str, text: str) -> Any:
    """Parse the text of a flag or variable into a value for `key`, which may still be invalid."""
    value = _parse_text(key, text.strip())
    if key == "reasoning":  # its short forms are kept
        return value
    single: dict[str, Any] = {}
    assign(single, key, value)
    try:
        msgspec.convert(single, Settings)
    except (ValueError, RecursionError):
        from soba.config.coercion import coerce_settings

        value = coerce_settings(single)
        for part in key.split(".", 1):
            value = value[part]
    return value


def _parse_text(key: str, text: str) -> Any:
    if key in _TEXT_KEYS:
        return text
    # `network.publish` is false by default, but can be a list.
    if isinstance(DEFAULTS.get(key), bool) and not text.startswith("["):
        return BOOLEAN_WORDS.get(text.lower(), text)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    is_whole = isinstance(value, float) and value.is_integer()
    return text if is_whole and re.fullmatch(DOTTED_THOUSANDS, text) else value


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Suggest the closest of `known` in a sentence with a leading space, or "" if none is close."""
    import difflib

    names = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower()[:100], names, n=1)
    return f" Did you mean `{names[nearest[0]]}`?" if nearest else ""


def expand_reasoning(value: Any) -> Any:
    """Expand a short `reasoning` value, such as "high" or 4096, to its object form.

    Any other value is returned unchanged.
    """
    word = str(value).strip().lower()
    if word == "default":
        return {"mode": "provider_default"}
    if word in ("on", "off", "true", "false"):
        return {"mode": "toggle", "enabled": word in ("on", "true")}
    if value is not None and word in get_args(Effort):
        return {"mode": "effort", "effort": word}
    if word.isdecimal() and len(word) < 12:
        return {"mode": "budget", "maxTokens": int(word)}
    return value
