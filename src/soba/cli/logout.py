"""`soba logout`: forget saved keys."""

from soba.cli.arguments import CommandParser, complete_with_providers
from soba.config.credentials import SERVICES, save_key, saved_keys
from soba.config.home import find_home
from soba.core.errors import ConfigError
from soba.core.text import strip_control_characters


def main(arguments: list[str]) -> int:
    """Delete one saved key or all of them, and return the exit code."""
    parser = CommandParser(prog="soba logout", description="Forget a key that `soba login` saved.")
    which = parser.add_mutually_exclusive_group()
    one = which.add_argument(
        "name", metavar="PROVIDER", nargs="?", help="needed if there are several"
    )
    complete_with_providers(one, SERVICES)
    which.add_argument("--all", action="store_true", help="forget every key")
    parsed = parser.parse_args(arguments)
    home = find_home()
    saved = list(saved_keys(home))
    if len(saved) > 1 and not (parsed.name or parsed.all):
        raise ConfigError(f"Name one of {', '.join(saved)}, or pass --all.")
    chosen = [name for name in saved if parsed.name in (None, name)]
    for name in chosen:
        save_key(home, name, None)
        print(strip_control_characters(f"Forgot the key for {name}."))
    if not chosen:
        print("There is no such saved key.")
    return 0
