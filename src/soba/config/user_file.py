"""Changing the user's own `config.json`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from soba.config.files import edit_json_file
from soba.config.home import HomePaths
from soba.config.schema import FILE_NAME, schema_text
from soba.config.setting_names import SPELLINGS, assign, flatten
from soba.config.validation import require_version, validate_settings
from soba.system.files import replace_file


@contextlib.contextmanager
def editing_settings(home: HomePaths) -> Iterator[dict[str, Any]]:
    """Edit the file, creating it if need be. Keys that Soba does not know are kept."""
    with edit_json_file(home.config_file) as content:
        require_version(content, str(home.config_file))
        reference = f"./{FILE_NAME}"
        if not content:
            content["$schema"] = reference
        yield content
        if content.get("$schema") == reference:
            replace_file(home.config / FILE_NAME, schema_text())


def set_setting(content: dict[str, Any], key: str, value: Any, place: str) -> list[str]:
    """Set `key`, which replaces its other spelling. Return the warnings about `value`, or raise."""
    key = SPELLINGS.get(key, key)
    alone: dict[str, Any] = {}
    assign(alone, key, value)
    _, warnings = validate_settings(alone, place)
    for second, first in SPELLINGS.items():
        if first == key:
            _remove(content, second)
        elif second in dict(flatten(alone)):
            _remove(content, first)
    assign(content, key, value)
    return warnings


def remove_setting(content: dict[str, Any], key: str) -> bool:
    """Remove `key` in both its spellings, and say whether it was there."""
    key = SPELLINGS.get(key, key)
    names = [key, *(second for second, first in SPELLINGS.items() if first == key)]
    return sum(_remove(content, name) for name in names) > 0


def _remove(content: dict[str, Any], key: str) -> bool:
    section, _, field = key.partition(".")
    holder, name = (content, key) if key in content else (content.get(section), field)
    if not isinstance(holder, dict) or name not in holder:
        return False
    del holder[name]
    return True
