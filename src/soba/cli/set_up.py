"""The dialogue that a terminal gets when no model is set up."""

import asyncio
import sys
from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from soba.cli.login import ask_key, keep_key
from soba.config import provider_editing
from soba.config.loader import Config
from soba.config.providers import AGENTS, EMBEDDED, VENDORS
from soba.config.settings import ProviderDefinition
from soba.config.user_file import editing_settings, set_setting
from soba.config.validation import convert_or_raise
from soba.core.errors import ConfigError
from soba.core.text import strip_control_characters
from soba.runtimes.detection import detect

T = TypeVar("T")

_OWN = "endpoint"
_TRIES = 3


def dialogue(config: Config) -> None:
    choices = {
        offer.id: f"{offer.name}, which is on this machine ({offer.cost_class})"
        for offer in asyncio.run(detect(config, AGENTS)).offers
    }
    choices |= {vendor.id: f"{vendor.name}, with an API key" for vendor in VENDORS.values()}
    choices[_OWN] = "Another endpoint that speaks Chat Completions"
    choices[EMBEDDED] = "A small, weak model on this machine: no key, a 6 GB download"
    lines = [f"  {number:>2}  {text}" for number, text in enumerate(choices.values(), 1)]
    print("Soba needs a model. Who should serve it?", *lines, sep="\n", file=sys.stderr)
    answers = {str(number): name for number, name in enumerate(choices, 1)}
    answers |= {name: name for name in choices}
    while not (chosen := answers.get(_ask(f"Number (1-{len(choices)}): ").lower())):
        pass

    if chosen == _OWN:
        _own_endpoint(config)
    elif chosen in AGENTS:
        with editing_settings(config.home) as content:
            set_setting(content, "runtime", chosen, "The set-up")
    else:
        if chosen in VENDORS:
            prompt = f"Key for {chosen} (not shown): "
            _insist(ask_key, prompt, lambda key: keep_key(config.home, chosen, key))
        provider_editing.use(config.home, chosen)
    print(f"Saved your choice in {config.home.config_file}.\n", file=sys.stderr)


def _own_endpoint(config: Config) -> None:
    def define(address: str) -> ProviderDefinition:
        return convert_or_raise(
            {"id": _OWN, "baseUrl": address}, ProviderDefinition, "The endpoint"
        )

    def keep(key: str) -> None:
        if key.strip():
            keep_key(config.home, _OWN, key)

    definition = _insist(_ask, "Address, such as http://localhost:8080/v1: ", define)
    if model := _ask("Model (Enter for the one that it lists): "):
        definition = replace(definition, default_model=model)
    _insist(ask_key, "Key (not shown; Enter for none): ", keep)
    provider_editing.add(config.home, definition, activate=True)


def _insist(ask: Callable[[str], str], prompt: str, take: Callable[[str], T]) -> T:
    """Ask again if `take` refuses, but not for ever, as an ended input gives an empty key."""
    for _ in range(_TRIES - 1):
        answer = ask(prompt)
        try:
            return take(answer)
        except ConfigError as error:
            print(strip_control_characters(str(error)), file=sys.stderr)
    return take(ask(prompt))


def _ask(prompt: str) -> str:
    print(prompt, end="", file=sys.stderr, flush=True)
    if not (line := sys.stdin.readline()):
        raise ConfigError("Nothing was chosen.")
    return line.strip()
