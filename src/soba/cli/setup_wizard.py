"""The first-run questions that choose a model, asked at a terminal when none is configured."""

import asyncio
import sys
from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from soba.cli.login import ask_key, check_and_save_key
from soba.config import provider_editing
from soba.config.loader import Config
from soba.config.presets import built_in_id
from soba.config.providers import EMBEDDED, VENDORS, all_providers
from soba.config.runtime_registry import runtime_entries
from soba.config.settings import ProviderDefinition
from soba.config.user_file import editing_settings, set_setting
from soba.config.validation import convert_or_raise
from soba.core.errors import ConfigError
from soba.core.text import strip_control_characters
from soba.runtimes.detection import detect

T = TypeVar("T")

_CUSTOM_PROVIDER_ID = "endpoint"
_MAX_ATTEMPTS = 3


def run_setup_wizard(config: Config) -> None:
    """Ask who should serve the model, and for a key if one is needed, and save the answers."""
    agents = runtime_entries(config.settings)
    choices = {
        offer.id: f"{offer.name}, which is on this machine ({offer.cost_class})"
        for offer in asyncio.run(detect(config, agents)).offers
    }
    for provider in all_providers(config.settings.registry).values():
        if vendor := VENDORS.get(built_in_id(provider)):
            choices[vendor.id] = f"{vendor.name}, with an API key"
    choices[_CUSTOM_PROVIDER_ID] = "Another endpoint that speaks Chat Completions"
    choices[EMBEDDED] = "A small, weak model on this machine: no key, a 6 GB download"
    lines = [f"  {number:>2}  {text}" for number, text in enumerate(choices.values(), 1)]
    print("Soba needs a model. Who should serve it?", *lines, sep="\n", file=sys.stderr)
    answers = {str(number): name for number, name in enumerate(choices, 1)}
    answers |= {name: name for name in choices}
    while not (chosen := answers.get(_ask(f"Number (1-{len(choices)}): ").lower())):
        pass

    if chosen == _CUSTOM_PROVIDER_ID:
        _set_up_custom_endpoint(config)
    elif chosen in agents:
        with editing_settings(config.home) as content:
            set_setting(content, "runtime", chosen, "The set-up")
    else:
        if chosen in VENDORS:
            prompt = f"Key for {chosen} (not shown): "
            _ask_until_valid(
                ask_key, prompt, lambda key: check_and_save_key(config.home, chosen, key)
            )
        provider_editing.use(config.home, chosen)
    print(f"Saved your choice in {config.home.config_file}.\n", file=sys.stderr)


def _set_up_custom_endpoint(config: Config) -> None:
    def define(address: str) -> ProviderDefinition:
        return convert_or_raise(
            {"id": _CUSTOM_PROVIDER_ID, "baseUrl": address}, ProviderDefinition, "The endpoint"
        )

    def save_if_given(key: str) -> None:
        if key.strip():
            check_and_save_key(config.home, _CUSTOM_PROVIDER_ID, key)

    definition = _ask_until_valid(_ask, "Address, such as http://localhost:8080/v1: ", define)
    if model := _ask("Model (Enter for the one that it lists): "):
        definition = replace(definition, default_model=model)
    _ask_until_valid(ask_key, "Key (not shown; Enter for none): ", save_if_given)
    provider_editing.add(config.home, definition, activate=True)


def _ask_until_valid(ask: Callable[[str], str], prompt: str, accept: Callable[[str], T]) -> T:
    """Ask until `accept` does not raise ConfigError, and return its result.

    Attempts are limited, because an input that has ended gives an empty key for ever.
    """
    for _ in range(_MAX_ATTEMPTS - 1):
        answer = ask(prompt)
        try:
            return accept(answer)
        except ConfigError as error:
            print(strip_control_characters(str(error)), file=sys.stderr)
    return accept(ask(prompt))


def _ask(prompt: str) -> str:
    print(prompt, end="", file=sys.stderr, flush=True)
    if not (line := sys.stdin.readline()):
        raise ConfigError("Nothing was chosen.")
    return line.strip()
