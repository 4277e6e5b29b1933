"""Making an `OutputSpec` from an app's type or schema."""

import dataclasses
import sys
import typing
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec import inspect

from soba.core.errors import ConfigError
from soba.core.formatting import one_line
from soba.core.output_spec import OutputSpec
from soba.engine.output.schema_check import check_schema, encode_schema

_MAX_ERRORS = 10
_TIME_FORMATS: dict[type, str] = {inspect.DateTimeType: "date-time", inspect.TimeType: "time"}

_Described = tuple[dict[str, Any], Callable[[Any], Any] | None]


def output_spec(output: Any) -> OutputSpec:
    """Describe a type or a JSON Schema as an `OutputSpec`. Raises ConfigError."""
    schema, convert = (dict(output), None) if isinstance(output, Mapping) else _describe(output)
    # It is a copy, so that the app's later changes do not reach a run.
    schema = msgspec.json.decode(encode_schema(schema))
    check_schema(schema)
    return OutputSpec(schema, convert, is_local=True)


def _describe(kind: Any) -> _Described:
    if not (isinstance(kind, type) or typing.get_origin(kind) or hasattr(kind, "__value__")):
        raise ConfigError(
            "`output` takes a type, or a JSON Schema as a dictionary, "
            f"and not an instance of {type(kind).__name__}."
        )
    try:
        if "pydantic" in sys.modules and _needs_pydantic(kind, set()):
            return _describe_with_pydantic(kind)
        return _describe_with_msgspec(kind)
    except (TypeError, ValueError, NameError, RuntimeError) as error:
        name, cause = getattr(kind, "__name__", kind), one_line(str(error), 400)
        raise ConfigError(f"The `output` type {name} has no JSON form: {cause}") from error


def _needs_pydantic(kind: Any, seen: set[Any]) -> bool:
    """Whether a type holds, at any depth, a model or an annotation that is Pydantic's."""
    packages = {str(getattr(one, "__module__", "")).partition(".")[0] for one in (kind, type(kind))}
    if packages & {"pydantic", "pydantic_core", "annotated_types"}:
        return True
    if hasattr(kind, "__get_pydantic_core_schema__") or hasattr(kind, "__pydantic_validator__"):
        return True
    parts = [*typing.get_args(kind), *filter(None, [typing.get_origin(kind)])]
    if hasattr(kind, "__value__") and kind not in seen:  # an alias from a `type` statement
        seen.add(kind)
        parts.append(kind.__value__)
    elif isinstance(kind, type) and kind not in seen:
        seen.add(kind)
        if dataclasses.is_dataclass(kind) or issubclass(kind, dict | tuple):
            parts += typing.get_type_hints(kind, include_extras=True).values()
    return any(_needs_pydantic(part, seen) for part in parts)


def _describe_with_pydantic(kind: Any) -> _Described:
    import pydantic

    adapter = pydantic.TypeAdapter(kind)

    def convert(value: Any) -> Any:
        try:
            # Only from JSON does a strict model take a date as a string, or a tuple as a list.
            return adapter.validate_json(msgspec.json.encode(value))
        except pydantic.ValidationError as error:
            lines = (
                f"{'.'.join(map(str, ('$', *one['loc'])))}: {one['msg']}"
                for one in error.errors()[:_MAX_ERRORS]
            )
            raise ValueError("\n".join(lines)) from error

    return adapter.json_schema(), convert


def _describe_with_msgspec(kind: Any) -> _Described:
    schema, decoder = msgspec.json.schema(kind), msgspec.json.Decoder(kind, strict=False)
    _add_time_formats(inspect.type_info(kind), schema, dict(schema.get("$defs", {})))
    # Being lax lets 2.0 be an integer, as the schema does. That has refused the rest by then.
    return schema, lambda value: decoder.decode(msgspec.json.encode(value))


def _add_time_formats(info: inspect.Type, schema: dict[str, Any], unseen: dict[str, Any]) -> None:
    """Give times their `format`. msgspec calls one that may lack a zone just a string."""
    if reference := schema.get("$ref"):
        schema = unseen.pop(reference.rpartition("/")[2], {})
    pairs: list[tuple[inspect.Type, Any]] = []
    if isinstance(info, inspect.Metadata):
        pairs = [(info.type, schema)]
    elif isinstance(info, inspect.UnionType):
        others = [one for one in info.types if not isinstance(one, inspect.NoneType)]
        branches = [one for one in schema.get("anyOf", ()) if one.get("type") != "null"]
        pairs = [*zip(others, branches, strict=True)] if len(others) == len(branches) == 1 else []
    elif isinstance(info, inspect.CollectionType):
        pairs = [(info.item_type, schema.get("items"))]
    elif isinstance(info, inspect.DictType):
        pairs = [(info.value_type, schema.get("additionalProperties"))]
    elif fields := getattr(info, "fields", None):
        pairs = [(f.type, schema.get("properties", {}).get(f.encode_name)) for f in fields]
    elif type(info) in _TIME_FORMATS:
        schema.setdefault("format", _TIME_FORMATS[type(info)])
    for inner, inner_schema in pairs:
        if isinstance(inner_schema, dict):
            _add_time_formats(inner, inner_schema, unseen)
