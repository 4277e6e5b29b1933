"""Validating configuration, with errors that name the source, the key and the fix."""

import os
import re
from collections.abc import Iterator
from typing import Any, TypeVar, get_args

import msgspec

from soba.config.provider_additions import validate_providers
from soba.config.setting_names import ALIASES, DEFAULTS, REASONING_WORDS, SECTIONS, expand_reasoning
from soba.config.setting_names import did_you_mean as did_you_mean
from soba.config.setting_types import Command, type_info
from soba.config.settings import Settings
from soba.core.errors import ConfigError

VERSION = 1
"""The format version of configuration files. A file with no `version` has version 1."""

T = TypeVar("T")

_TOP_LEVEL_KEYS = {key.partition(".")[0] for key in DEFAULTS}


def validate_settings(written: dict[str, Any], place: str) -> tuple[dict[str, Any], list[str]]:
    """Validate one source's settings, raising a ConfigError that starts with `place`.

    Returns the known settings under their canonical names and types, and warnings of what is not
    in effect.
    """
    require_version(written, place)
    values = {key: value for key, value in written.items() if key not in ("$schema", "version")}
    for alias, canonical in ALIASES.items():
        section, _, field = alias.rpartition(".")
        holder = values
        if section:
            if not isinstance(values.get(section), dict):
                continue
            holder = values[section] = dict(values[section])
        if (value := holder.pop(field, None)) is None:
            continue
        if values.get(canonical) not in (None, value) and _differ(canonical, values, value):
            raise ConfigError(
                f"{place}: `{canonical}` and `{alias}` are one setting, and they disagree. "
                "Remove one."
            )
        values[canonical] = value
    if "reasoning" in values:
        values["reasoning"] = expand_reasoning(values["reasoning"])
    warnings: list[str] = []
    if (servers := values.get("mcpServers")) and isinstance(servers, dict):
        from soba.config.mcp_entries import translate_entries

        values["mcpServers"], warnings = translate_entries(servers, place)
    try:
        settings = convert_or_raise(values, Settings, place)
    except ConfigError:
        from soba.config.coercion import coerce_settings

        values = coerce_settings(values)
        settings = convert_or_raise(values, Settings, place)
    if providers := settings.registry.custom_providers:
        validate_providers(providers, values["registry"]["customProviders"], place)
    if settings.acp_agents:
        from soba.config.acp_agents import validate_agents

        validate_agents(settings.acp_agents, place)
    if settings.deny_paths:
        from soba.config.path_patterns import validate_patterns

        validate_patterns(settings.deny_paths, place)
    # An unknown key is unchecked, and one with a dot in it would be merged into a section.
    known = {key: value for key, value in values.items() if key in _TOP_LEVEL_KEYS}
    own = {key: value for key, value in values.items() if key != "workspaces"}
    warnings += unknown_keys(own, settings, place)
    if settings.workspaces:
        known["workspaces"] = {}
        for folder, entry in settings.workspaces.items():
            known["workspaces"][folder], found = _validate_workspace(folder, entry, place)
            warnings += found
    return known, warnings


def _differ(key: str, values: dict[str, Any], other: Any) -> bool:
    """Whether `other` means something else than the value of `key` does, as 7 and "7" do not."""
    from soba.config.coercion import coerce_settings

    return coerce_settings({key: values[key]}) != coerce_settings({key: other})


def _validate_workspace(
    folder: str, entry: dict[str, Any], place: str
) -> tuple[dict[str, Any], list[str]]:
    """Validate one entry of `workspaces`, as `validate_settings` does a file."""
    if not folder.startswith(("/", "~")) or "\0" in folder:
        raise ConfigError(
            f"{place}: `workspaces` has the key `{folder}`, which must be a folder's absolute "
            "path, or start with `~`."
        )
    place = f"{place}, in `workspaces` for {folder}"
    if "workspaces" in entry:
        raise ConfigError(f"{place}: `workspaces` cannot be nested.")
    values, warnings = validate_settings(entry, place)
    if "*" in folder and not os.path.isdir(os.path.expanduser(folder)):
        warnings.append(f"{place}: this is ignored, as a key names one folder and is no pattern.")
    return values, warnings


def require_version(written: dict[str, Any], place: str) -> None:
    """Raise ConfigError unless a file's format `version` is one that this Soba reads."""
    version = written.get("version", VERSION)
    if isinstance(version, str) and re.fullmatch(r"\s*[0-9]{1,9}\s*", version):
        version = int(version.strip())
    if type(version) is not int or version < VERSION:
        raise ConfigError(f"{place}: `version` is the file's format, and must be {VERSION}.")
    if version > VERSION:
        raise ConfigError(
            f"{place} has format version {version}, and this Soba reads {VERSION}. Update Soba."
        )


def validate_check(command: object, name: str = "`check`") -> None:
    """Raise ConfigError unless a run's check, which was given as `name`, is a command or None."""
    if command is not None and not _is_valid(command, Command):
        raise ConfigError(f'{name} must be a command that is not blank, such as "pytest -q".')
    convert_or_raise(command, object, name)  # which refuses text that is not valid Unicode


def convert_or_raise(value: Any, kind: type[T], place: str) -> T:
    """Convert `value` to `kind`, or raise a ConfigError that says what `place` should hold."""
    try:
        # Encoding rejects invalid Unicode now, which would otherwise fail later in a request.
        msgspec.json.encode(value)
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        key = path.strip(".`")
        expected = _describe_expected(kind, key, problem)
        key = _fill_dict_keys(key, value, kind) if "[...]" in key else key
        if expected and re.match(
            r"Expected `(int|float|bool)(?! \| array)[^`]*`, got `str`", problem
        ):
            expected += ", not text"
        if expected:
            raise ConfigError(f"{place}: `{key}` must be {expected}.") from error
        raise ConfigError(f"{place}: {f'`{key}`: ' if key else ''}{problem}.") from error
    except UnicodeError as error:
        raise ConfigError(f"{place} holds text that is not valid Unicode.") from error
    except (TypeError, RecursionError) as error:
        raise ConfigError(f"{place} holds a value that is not JSON: {error}.") from error


def _fill_dict_keys(key: str, value: Any, kind: Any) -> str:
    """Replace each `[...]` in an error path with the invalid entry's name, which msgspec omits."""
    named = ""
    for segment in _path_segments(key):
        if segment == "[...]":
            kind = get_args(kind)[1]
            segment = next(name for name, entry in value.items() if not _is_valid(entry, kind))
            named, value = f"{named}.{segment}", value[segment]
        elif segment.startswith("["):
            kind = get_args(kind)[0]
            named, value = named + segment, list(value)[int(segment[1:-1])]
        else:
            kind = next(f.type for f in msgspec.structs.fields(kind) if f.encode_name == segment)
            named, value = f"{named}.{segment}", value[segment]
    return named.removeprefix(".")


def _is_valid(value: Any, kind: Any) -> bool:
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError:
        return False
    return True


def _path_segments(key: str) -> list[str]:
    return re.findall(r"\[[^]]*]|[^.[]+", key)


def unknown_keys(written: Any, result: msgspec.Struct, place: str) -> list[str]:
    """List a warning for each key that was ignored when `written` was converted to `result`."""
    return [f"{place}: {warning}" for warning in _unknown_key_warnings(written, result)]


def _unknown_key_warnings(written: Any, result: Any, path: str = "") -> Iterator[str]:
    """Yield a warning for each key of `written` that `result` lacks, at any depth.

    This walks the values, because inspecting the types would slow every start.
    """
    if isinstance(result, msgspec.Struct) and isinstance(written, dict):
        fields = dict(
            zip(result.__struct_encode_fields__, msgspec.structs.astuple(result), strict=True)
        )
        for key, inner in written.items():
            if key in fields or key == result.__struct_config__.tag_field:
                yield from _unknown_key_warnings(inner, fields.get(key), f"{path}{key}.")
            elif not path and str(key).partition(".")[0] in SECTIONS:
                section, _, field = key.partition(".")
                yield f'`{key}` is ignored. Nest it: "{section}": {{"{field}": ...}}'
            else:
                yield f"unknown key `{path}{key}` is ignored.{did_you_mean(str(key), fields)}"
    elif isinstance(result, tuple):
        for index, (inner, item) in enumerate(zip(written, result, strict=False)):
            yield from _unknown_key_warnings(inner, item, f"{path[:-1]}[{index}].")
    elif isinstance(result, dict):
        for key, inner in written.items():
            yield from _unknown_key_warnings(inner, result.get(key), f"{path}{key}.")


def _without_none(info: Any) -> Any:
    """Unwrap the type information of `X | None` to that of `X`."""
    if isinstance(info, msgspec.inspect.UnionType) and info.includes_none and len(info.types) == 2:
        return next(t for t in info.types if not isinstance(t, msgspec.inspect.NoneType))
    return info


def _describe_expected(kind: type, key: str, problem: str) -> str:
    """Describe in words what the value at `key` should be, or "" if `problem` says it better."""
    types = msgspec.inspect
    info: Any = type_info(kind)
    for segment in _path_segments(key):
        if isinstance(info, types.StructType):
            info = next(field.type for field in info.fields if field.encode_name == segment)
        elif isinstance(info, types.VarTupleType | types.DictType):
            info = info.value_type if isinstance(info, types.DictType) else info.item_type
        info = _without_none(info)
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
        case types.UnionType(types=(types.BoolType(), types.VarTupleType())):
            port = "a port from 1 to 65535"
            return port if key.endswith("]") else "true, false or a list of ports, such as [3000]"
        case types.UnionType():
            return f"one of {', '.join(REASONING_WORDS)}, or a number of tokens above 0"
    return ""
