"""Settings, changed for this sitting only."""

import json
from typing import Any, cast, get_args

import msgspec

from soba.config.display import shown_settings
from soba.config.providers import AGENTS
from soba.config.settings import Mode
from soba.tui import language
from soba.tui.commands import Command, one_of
from soba.tui.dialogues import Choice, Picker
from soba.tui.interface import Interface
from soba.tui.language import LANGUAGES, N_, _
from soba.tui.themes import THEMES

_MODES = get_args(Mode)
# `full` has no sandbox, so it is never one keypress away.
_NEXT_MODE: dict[Mode, Mode] = {
    "auto": "read-only",
    "read-only": "ask",
    "ask": "auto",
    "full": "auto",
}


async def _permissions(ui: Interface, word: str) -> None:
    session = ui.conductor.session
    mode = cast(Mode, one_of(word, _MODES)) if word else _NEXT_MODE[session.permissions]
    session.permissions = mode
    if mode == "full":
        ui.view.warn(_("Commands now run with no sandbox, and nothing asks."))


def _in_force(ui: Interface) -> dict[str, dict[str, Any]]:
    """The settings, under what has been chosen here."""
    session, settings = ui.conductor.session, shown_settings(ui.config)
    chosen: dict[str, object] = {
        "theme": ui.terminal.theme,
        "lang": language.current,
        "permissions": session.permissions,
    }
    if session.runtime.id not in AGENTS:  # an agent compacts by itself
        chosen["compaction.auto"] = session.runtime.auto_compact
    if session.helm.reasoning:
        chosen["reasoning"] = msgspec.to_builtins(session.helm.reasoning)
    if session.helm.switched:
        chosen |= {"runtime": session.runtime.id, "model": session.runtime.model}
    for key, value in chosen.items():
        if value != settings[key]["value"]:
            settings[key] = {"value": value, "source": "session"}
    return settings


async def _config(ui: Interface, word: str) -> None:
    rows = [
        (key, f"{json.dumps(row['value'], ensure_ascii=False)}  ({row['source']})")
        for key, row in _in_force(ui).items()
        if (word.lower() in key.lower() if word else row["source"] != "default")
    ]
    ui.view.pairs([(_("File"), str(ui.config.home.config_file)), *rows])
    ui.view.say(_("/config KEY shows a default. To save a setting: soba config set KEY VALUE"))


async def _choose(
    ui: Interface, word: str, title: str, labels: dict[str, str], current: str
) -> str:
    if word:
        return one_of(word, labels)
    choices = [Choice(value, label) for value, label in labels.items()]
    return await ui.ask(Picker(title, choices, current=current)) or current


async def _theme(ui: Interface, word: str) -> None:
    labels = {name: name for name in THEMES}
    ui.terminal.theme = await _choose(ui, word, _("Theme"), labels, ui.terminal.theme)
    _say_how_to_keep(ui, "theme", ui.terminal.theme)


async def _lang(ui: Interface, word: str) -> None:
    labels = {code: f"{code}  {name}" for code, name in LANGUAGES.items()}
    language.choose(await _choose(ui, word, _("Language"), labels, language.current))
    _say_how_to_keep(ui, "lang", language.current)


def _say_how_to_keep(ui: Interface, key: str, value: str) -> None:
    ui.view.say(_("To keep it: soba config set {key} {value}", key=key, value=value))


COMMANDS = (
    Command("permissions", N_("cycle or set the permission mode"), _permissions, lambda ui: _MODES),
    Command("config", N_("show the settings"), _config, lambda ui: shown_settings(ui.config)),
    Command("theme", N_("choose the colours"), _theme, lambda ui: THEMES),
    Command("lang", N_("choose the language"), _lang, lambda ui: LANGUAGES),
)
