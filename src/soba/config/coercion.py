"""Reading a setting as its type requires, where what was typed has only one meaning.

Inspecting the types is slow, so this is imported only for settings that are invalid as written.
"""

import re
from collections.abc import Iterable
from typing import Any

from msgspec import inspect

from soba.config.setting_types import BOOLEAN_WORDS, DOTTED_THOUSANDS, type_info
from soba.config.settings import Settings

_NUMBER = re.compile(r"[+-]?([0-9]{1,30}(\.[0-9]{0,30})?|\.[0-9]{1,30})([eE][+-]?[0-9]{1,2})?")


def coerce_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Copy `values`, correcting the case of choices, outer spaces, and numbers or booleans as text.

    A value that is valid, or that has no single reading, stays as it is.
    """
    coerced: dict[str, Any] = _coerce(values, type_info(Settings))
    return coerced


def _coerce(value: Any, kind: inspect.Type) -> Any:
    match kind, value:
        case inspect.Metadata(type=inner), _:
            return _coerce(value, inner)
        case inspect.UnionType(types=members), _:
            # msgspec allows a union one member for each JSON type, so at most one has a reading.
            readings = (_coerce(value, member) for member in members)
            return next((reading for reading in readings if reading is not value), value)
        case inspect.StructType() as struct, dict():
            return _coerce_struct(value, struct)
        case inspect.DictType(value_type=inner), dict():
            return {name: _coerce(item, inner) for name, item in value.items()}
        case inspect.VarTupleType(item_type=inner), list() | tuple():
            return [_coerce(item, inner) for item in value]
        case inspect.LiteralType(values=choices), str():
            return _find_choice(value, choices) or value
        case inspect.BoolType(), str():
            return BOOLEAN_WORDS.get(value.strip().lower(), value)
        case inspect.FloatType(), str() if _NUMBER.fullmatch(value.strip()):
            return _whole_if_possible(float(value.strip()))
        case inspect.IntType(), str() if _NUMBER.fullmatch(text := value.strip()):
            return (
                value if re.fullmatch(DOTTED_THOUSANDS, text) else _whole_if_possible(float(text))
            )
        case inspect.IntType(), float():
            return _whole_if_possible(value)
        case inspect.StrType(pattern=str(pattern)), str() if not re.search(pattern, value):
            return value.strip()
    return value


def _coerce_struct(value: dict[str, Any], kind: inspect.StructType) -> dict[str, Any]:
    tag = {}
    if kind.tag_field:
        if not _find_choice(str(value.get(kind.tag_field)), [kind.tag]):
            return value
        tag[kind.tag_field] = kind.tag
    fields = {field.encode_name: field.type for field in kind.fields}
    return {k: _coerce(v, fields[k]) if k in fields else v for k, v in value.items()} | tag


def _find_choice(text: str, choices: Iterable[object]) -> object:
    """The one choice that differs from `text` only in case, spaces, `-` and `_`, or None."""

    def letters(word: object) -> str:
        return re.sub(r"[\s_-]", "", str(word)).lower()

    found = [choice for choice in choices if letters(choice) == letters(text)]
    return found[0] if len(found) == 1 else None


def _whole_if_possible(number: float) -> float:
    return int(number) if number.is_integer() else number
