"""`soba config`: show the settings in force, and change the user's file."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path

from soba.cli.arguments import CommandParser, add_run_flags, add_setting_flags, load_config
from soba.cli.output import print_json
from soba.config import provider_editing, setting_names, user_file
from soba.config.credentials import known_secrets
from soba.config.files import read_json_object
from soba.config.home import find_home
from soba.config.loader import Config, require_folder
from soba.config.masking import masked_settings
from soba.config.schema import schema_text
from soba.config.validation import did_you_mean
from soba.core.errors import ConfigError
from soba.core.text import strip_control_characters

_ACTIONS = {
    "show": (),
    "set": ("KEY", "VALUE"),
    "unset": ("KEY",),
    "import": (),
    "path": (),
    "schema": (),
}

_NAMED_ENTRIES = ("defaultModels.", "languageServers.", "acpAgents.")


def main(arguments: list[str]) -> int:
    """Run `soba config` with its arguments, and return the exit code."""
    parser = CommandParser(
        prog="soba config",
        usage="soba config show [--json] | set [--here] KEY VALUE | unset [--here] KEY | "
        "import [--dry-run] [--yes] | path | schema",
        description="show    every value in force, and the layer that set it; takes a run's flags\n"
        "set     one key in your file, such as: soba config set limits.readLines 800\n"
        "unset   go back to the default\n"
        "import  copy your Claude Code and Codex set-up, and this repository's, after asking\n"
        "path    where your file is\n"
        "schema  the file's JSON Schema",
    )
    words = parser.add_argument("words", nargs="*", metavar="ACTION", help="and its arguments")
    vars(words)["completer"] = lambda parsed_args, **_: (
        setting_names.DEFAULTS if parsed_args.words else _ACTIONS
    )
    parser.add_argument(
        "--here", action="store_true", help="set or unset for this folder only, under `workspaces`"
    )
    parser.add_argument("--dry-run", action="store_true", help="only show what import would do")
    parser.add_argument("--yes", action="store_true", help="import without asking")
    add_run_flags(parser, hidden=True)
    add_setting_flags(parser, hidden=True)
    parsed = parser.parse_intermixed_args(arguments)
    action, *values = parsed.words or ["show"]
    if action not in _ACTIONS:
        parser.error(f"there is no action `{action}`")
    if len(values) != len(_ACTIONS[action]):
        parser.error(f"expected: soba config {' '.join([action, *_ACTIONS[action]])}")
    if parsed.config and action in ("set", "unset", "import"):
        _warn([f"`{action}` changes only your own file, and not {parsed.config}."])
    if parsed.here and action not in ("set", "unset"):
        parser.error("--here goes with `set` or `unset`")
    if (parsed.dry_run or parsed.yes) and action != "import":
        parser.error("--dry-run and --yes go with `import`")
    if parsed.json and action == "import":
        parser.error("`import` has no --json")
    folder = require_folder(parsed.workspace, "The workspace") if parsed.here else None
    match action:
        case "show":
            _show(load_config(parsed), parsed.json)
        case "set":
            _set(values[0], values[1], folder)
            if not folder:
                _warn_if_replaced_here(values[0], Path(parsed.workspace))
        case "unset":
            _unset(values[0], folder)
        case "import":
            from soba.cli.config_import import run_import

            run_import(load_config(parsed), dry_run=parsed.dry_run, yes=parsed.yes)
        case "path":
            print(find_home().config_file)
        case "schema":
            print(schema_text(), end="")
    return 0


def _show(config: Config, as_json: bool) -> None:
    _warn(map(known_secrets(config).scrub, config.warnings))
    rows = masked_settings(config)
    if as_json:
        print_json(rows, indent=2)
        return
    width = max(map(len, rows))
    source_width = max(9, *(len(row["source"]) for row in rows.values()))
    for key, row in rows.items():
        value = strip_control_characters(json.dumps(row["value"], ensure_ascii=False))
        print(f"{key:<{width}}  {row['source']:<{source_width}}  {value}")


def _set(key: str, text: str, folder: Path | None) -> None:
    _require_known(key)
    value = setting_names.parse_setting(setting_names.ALIASES.get(key, key), text)
    if not folder:
        _warn(provider_editing.set_user_setting(find_home(), key, value))
        return
    if key == "workspaces":
        raise ConfigError("`workspaces` cannot be nested. Leave out --here.")
    with user_file.editing_settings(find_home()) as content:
        entry = user_file.workspace_entry(content, folder)
        warnings = user_file.set_setting(entry, key, value, "the new value")
    _warn(warnings)


def _warn_if_replaced_here(key: str, folder: Path) -> None:
    """Warn if the entry of `workspaces` for `folder` replaces the value that was just set."""
    key = setting_names.ALIASES.get(key, key)
    for entry in user_file.workspace_entries(
        read_json_object(find_home().config_file) or {}, folder
    ):
        value = dict(setting_names.flatten(entry)).get(key)
        if value is not None and not isinstance(value, list | dict):
            _warn([f"This folder has its own `{key}`. To drop it: soba config unset --here {key}"])
            return


def _unset(key: str, folder: Path | None) -> None:
    with provider_editing.edit_guarding_api_key(find_home()) as (content, notes):
        if folder:
            was_set = user_file.remove_workspace_setting(content, folder, key)
        else:
            was_set = user_file.remove_setting(content, key)
        if not was_set:
            _require_known(key)
    _warn(notes)


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"Warning: {strip_control_characters(warning)}", file=sys.stderr)


def _require_known(key: str) -> None:
    if key.startswith("workspaces."):
        raise ConfigError(
            "To change one folder's setting, run there: soba config set --here KEY VALUE"
        )
    known = [*setting_names.DEFAULTS, *setting_names.SECTIONS, *setting_names.ALIASES]
    if key not in known and not key.startswith(_NAMED_ENTRIES):
        raise ConfigError(f"There is no setting `{key}`.{did_you_mean(key, known)}")
