"""Checking what a user wrote, with errors that name the place, the key and the fix."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar, get_args

import msgspec

from soba.config.setting_names import DEFAULTS, REASONING_WORDS, SECTIONS, SPELLINGS, long_reasoning
from soba.config.settings import Settings
from soba.core.errors import ConfigError

VERSION = 1
"""The format of configuration files. A file with no `version` has format 1."""

T = TypeVar("T")

_TOP_KEYS = {key.partition(".")[0] for key in DEFAULTS}


def validate_settings(written: dict[str, Any], place: str) -> tuple[dict[str, Any], list[str]]:
    """The valid settings in `written`, under their first spellings, and warnings for the rest."""
    require_version(written, place)
    values = {key: value for key, value in written.items() if key not in ("$schema", "version")}
    for second, first in SPELLINGS.items():
        section, _, field = second.rpartition(".")
        holder = values
        if section:
            if not isinstance(values.get(section), dict):
                continue
            holder = values[section] = dict(values[section])
        if (value := holder.pop(field, None)) is None:
            continue
        if values.get(first) not in (None, value):
            raise ConfigError(
                f"{place}: `{first}` and `{second}` are one setting, and they disagree. Remove one."
            )
        values[first] = value
    if "reasoning" in values:
        values["reasoning"] = long_reasoning(values["reasoning"])
    settings = convert_or_raise(values, Settings, place)
    # An unknown key is unchecked, and one with a dot in it would be merged into a section.
    known = {key: value for key, value in values.items() if key in _TOP_KEYS}
    return known, unknown_keys(values, settings, place)


def require_version(written: dict[str, Any], place: str) -> None:
    version = written.get("version", VERSION)
    if type(version) is not int or version < VERSION:
        raise ConfigError(f"{place}: `version` is the file's format, and must be {VERSION}.")
    if version > VERSION:
        raise ConfigError(
            f"{place} has format version {version}, and this Soba reads {VERSION}. Update Soba."
        )


def convert_or_raise(value: Any, kind: type[T], place: str) -> T:
    try:
        # Through JSON, so that text which is not Unicode stops here and not in a request.
        msgspec.json.encode(value)
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        key = path.strip(".`")
        wanted = _wanted(kind, key, problem)
        key = _with_names(key, value, kind) if "[...]" in key else key
        if wanted and re.match(r"Expected `(int|float|bool)[^`]*`, got `str`", problem):
            wanted += ", not text"
        if wanted:
            raise ConfigError(f"{place}: `{key}` must be {wanted}.") from error
        raise ConfigError(f"{place}: {f'`{key}`: ' if key else ''}{problem}.") from error
    except UnicodeError as error:
        raise ConfigError(f"{place} holds text that is not valid Unicode.") from error
    except (TypeError, RecursionError) as error:
        raise ConfigError(f"{place} holds a value that is not JSON: {error}.") from error


def _with_names(key: str, value: Any, kind: Any) -> str:
    """`key` with the name of the entry at fault for each `[...]`, which is all msgspec says."""
    named = ""
    for step in _steps(key):
        if step == "[...]":
            kind = get_args(kind)[1]
            step = next(name for name, entry in value.items() if not _fits(entry, kind))
            named, value = f"{named}.{step}", value[step]
        elif step.startswith("["):
            kind = get_args(kind)[0]
            named, value = named + step, list(value)[int(step[1:-1])]
        else:
            kind = next(f.type for f in msgspec.structs.fields(kind) if f.encode_name == step)
            named, value = f"{named}.{step}", value[step]
    return named.removeprefix(".")


def _fits(value: Any, kind: Any) -> bool:
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError:
        return False
    return True


def _steps(key: str) -> list[str]:
    return re.findall(r"\[[^]]*]|[^.[]+", key)


def unknown_keys(written: Any, result: msgspec.Struct, place: str) -> list[str]:
    """A warning for each key that was left out when `written` was converted to `result`."""
    return [f"{place}: {warning}" for warning in _unknown(written, result)]


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of `known`, with a leading space, or nothing."""
    import difflib

    names = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower()[:100], names, n=1)
    return f" Did you mean `{names[nearest[0]]}`?" if nearest else ""


def _unknown(written: Any, result: Any, path: str = "") -> Iterator[str]:
    """This follows the values, since looking into the types would slow every start."""
    if isinstance(result, msgspec.Struct) and isinstance(written, dict):
        fields = dict(
            zip(result.__struct_encode_fields__, msgspec.structs.astuple(result), strict=True)
        )
        for key, inner in written.items():
            if key in fields or key == result.__struct_config__.tag_field:
                yield from _unknown(inner, fields.get(key), f"{path}{key}.")
            elif not path and str(key).partition(".")[0] in SECTIONS:
                section, _, field = key.partition(".")
                yield f'`{key}` is ignored. Nest it: "{section}": {{"{field}": ...}}'
            else:
                yield f"unknown key `{path}{key}` is ignored.{did_you_mean(str(key), fields)}"
    elif isinstance(result, tuple):
        for index, (inner, item) in enumerate(zip(written, result, strict=False)):
            yield from _unknown(inner, item, f"{path[:-1]}[{index}].")
    elif isinstance(result, dict):
        for key, inner in written.items():
            yield from _unknown(inner, result.get(key), f"{path}{key}.")


def _bare(info: Any) -> Any:
    """`info` without the None of an optional type."""
    if isinstance(info, msgspec.inspect.UnionType) and len(info.types) == 2:
        return next(t for t in info.types if not isinstance(t, msgspec.inspect.NoneType))
    return info


def _wanted(kind: type, key: str, problem: str) -> str:
    """What the value at `key` should be, in words. Empty where `problem` says it better."""
    types = msgspec.inspect
    info: Any = types.type_info(kind)
    for step in _steps(key):
        if isinstance(info, types.StructType):
            info = next(field.type for field in info.fields if field.encode_name == step)
        elif isinstance(info, types.VarTupleType | types.DictType):
            info = info.value_type if isinstance(info, types.DictType) else info.item_type
        info = _bare(info)
    match info:
        case types.Metadata(extra_json_schema={"title": title}):
            return str(title)
        case types.LiteralType():
            return f"one of {', '.join(map(str, info.values))}"
        case types.IntType() | types.FloatType():
            noun = "a whole number" if isinstance(info, types.IntType) else "a number"
            low = f" above {info.gt}" if info.gt is not None else f" from {info.ge}"
            low = "" if info.ge and info.ge < -1e9 and ">=" not in problem else low
            high = f" to {info.le}" if info.le and (info.le < 1e9 or "<=" in problem) else ""
            return noun if info.gt is None and info.ge is None else f"{noun}{low}{high}"
        case types.BoolType():
            return "true or false"
        case types.StrType():
            return "text, in double quotes"
        case types.DictType() | types.StructType() if problem.startswith("Expected `object"):
            return "an object, in braces"
        case types.VarTupleType():
            return "a list, in square brackets"
        case types.UnionType():
            return f"one of {', '.join(REASONING_WORDS)}, or a number of tokens above 0"
    return ""
