"""`soba login`: save a key in the credentials file."""

import getpass
import re
import sys

from soba.cli.arguments import (
    CommandParser,
    add_setting_flags,
    complete_with_providers,
    load_config,
)
from soba.config.credentials import SERVICES, save_key
from soba.config.home import HomePaths
from soba.config.providers import EMBEDDED, all_providers, env_value
from soba.config.validation import did_you_mean
from soba.core.errors import ConfigError

_MAX_KEY_CHARACTERS = 16_384


def main(arguments: list[str]) -> int:
    """Save a provider's key from a flag, a prompt or a pipe, and return the exit code."""
    parser = CommandParser(
        prog="soba login",
        description="Save a key, for you alone. It is typed unseen, or piped in.",
    )
    which = parser.add_argument("name", metavar="PROVIDER", help="a provider's id, or tavily")
    complete_with_providers(which, SERVICES)
    add_setting_flags(parser, hidden=True)
    parsed = parser.parse_args(arguments)
    given, parsed.apiKey = parsed.apiKey, None
    config = load_config(parsed)
    providers = all_providers(config.settings.registry).values()
    variables = {p.id: p.api_key_env for p in providers if p.id != EMBEDDED} | SERVICES
    if parsed.name not in variables:
        # The name is not repeated, as people paste the key in its place.
        raise ConfigError(
            f"That is not something that takes a key.{did_you_mean(parsed.name, variables)} "
            f"Name one of: {', '.join(variables)}."
        )
    prompt = f"Key for {parsed.name}: "
    typed = given or (
        ask_key(prompt) if sys.stdin.isatty() else sys.stdin.read(_MAX_KEY_CHARACTERS + 1)
    )
    check_and_save_key(config.home, parsed.name, typed)
    if env_value(name := variables[parsed.name]):
        print(f"{name} is set, and is used first.")
    return 0


def ask_key(prompt: str) -> str:
    """Read a key at the terminal without echoing it. The end of input gives an empty string."""
    try:
        return getpass.getpass(prompt)
    except EOFError:
        return ""


def check_and_save_key(home: HomePaths, name: str, typed: str) -> None:
    """Save the key for `name` and say so, or raise ConfigError if `typed` cannot be a key."""
    key = typed.removeprefix("\ufeff").strip()
    if not key:
        raise ConfigError("No key was given, so nothing was saved.")
    if len(key) > _MAX_KEY_CHARACTERS or not re.fullmatch(r"[!-~]+", key):
        raise ConfigError("A key is one word of ASCII characters. Copy it again.")
    save_key(home, name, key)
    print(f"Saved the key for {name} in {home.credentials_file}.", file=sys.stderr)
