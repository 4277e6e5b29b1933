"""Reading the front matter of a Markdown file, which people write as not quite YAML."""

import re
from typing import Any

from soba.core.errors import ToolError

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_FIELD = re.compile(r"""^["']?(\w[\w-]*)["']?[ \t]*:(?!//)""", re.MULTILINE)
_MAX_CHARACTERS = 16 << 10
_MAX_FIELDS = 100
_MAX_ITEMS = 200
"""YAML's parser is slow for each item, and takes time with the square of the nesting."""
_ITEM = re.compile(r"[\[{,]|[-?:]\s")
_QUOTED = re.compile(r"""(["'])((?:(?!\1).)*)\1""")


def split_front_matter(text: str) -> tuple[dict[str, Any], str]:
    """Return a file's fields, in which every scalar is a string, and the text after them.

    A field that is not valid YAML is taken as it is written, and does not spoil the others.
    The values of a field that is repeated make one list. Raises ToolError, with a clause, if there
    is so much that parsing it would hold up the start.
    """
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    if not (found := _FRONT_MATTER.match(text)):
        return {}, text
    return parse_fields(found[1]), text[found.end() :]


def parse_fields(text: str) -> dict[str, Any]:
    """Parse a YAML mapping as leniently as `split_front_matter` does."""
    import textwrap

    text = textwrap.dedent(text.replace("\t", "  ").replace("\xa0", " "))
    _, *parts = _FIELD.split(text)
    keys, sources = parts[::2], parts[1::2]
    if len(text) > _MAX_CHARACTERS or len(keys) > _MAX_FIELDS:
        raise ToolError(f"its front matter has over {_MAX_FIELDS} fields or 16 KiB")
    fields = _load(text) if len(set(keys)) == len(keys) else None
    if not isinstance(fields, dict):
        fields = {}
        for key, source in zip(keys, sources, strict=True):
            value = _parse_value(source)
            fields[key] = [*_as_list(fields[key]), *_as_list(value)] if key in fields else value
    for key, source in zip(keys, sources, strict=True):
        if key == "argument-hint" and source.lstrip().startswith("["):  # no list is meant
            fields[key] = " ".join(source.split())
    return fields


def split_list(value: Any, separators: str = ",\n") -> list[str]:
    """Return the items of a field that is a list, a string with separators, or a list of those.

    Brackets of any kind hold an item together. Raises ValueError for any other value.
    """
    items = []
    for text in _as_list(value):
        if not isinstance(text, str):
            raise ValueError("must be a list of strings")
        depth = start = 0
        for index, character in enumerate(text):
            depth += (character in "([{") - (character in ")]}")
            if character in separators and depth <= 0:
                items.append(text[start:index])
                start = index + 1
        items.append(text[start:])
    return [item for text in items if (item := _unquote(text.strip()))]


def _parse_value(source: str) -> Any:
    """Parse all that follows the colon of one field."""
    if isinstance(parsed := _load(f"key: {source}"), dict) and len(parsed) == 1:
        return parsed["key"]
    first, *more = map(str.strip, source.split("\n"))
    more = [line for line in more if line and not line.startswith("#")]
    if not first and all(line.startswith("-") for line in more):
        return [_unquote(line[1:].strip()) for line in more]
    text = " ".join([first, *more] if first.strip("|>+-") else more)
    if text.startswith("[") and text.endswith("]") and "]" not in text.partition("] ")[2]:
        return split_list(text[1:-1])
    return _unquote(text)


def _load(text: str) -> Any:
    if len(_ITEM.findall(text)) > _MAX_ITEMS:
        return None
    import yaml

    try:
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError):
        return None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _unquote(text: str) -> str:
    return found[2] if (found := _QUOTED.fullmatch(text)) else text
