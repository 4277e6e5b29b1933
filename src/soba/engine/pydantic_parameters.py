"""The parameters of an app's function that have Pydantic types. Pydantic is imported only then."""

import dataclasses
import typing
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

_MAX_ERRORS = 20
_CONSTRAINT_PACKAGES = ("pydantic", "annotated_types")


def needs_pydantic(hint: Any, seen: tuple[Any, ...] = ()) -> bool:
    """Whether a type holds, at any depth, a model or a constraint that only Pydantic checks."""
    if any(hint is earlier for earlier in seen):
        return False
    if isinstance(hint, type) and (
        hasattr(hint, "__get_pydantic_core_schema__") or hasattr(hint, "__pydantic_validator__")
    ):
        return True
    if type(hint).__module__.partition(".")[0] in _CONSTRAINT_PACKAGES:
        return True
    inner = list(typing.get_args(hint))
    if dataclasses.is_dataclass(hint) or typing.is_typeddict(hint) or hasattr(hint, "__total__"):
        with suppress(NameError, TypeError):
            inner += typing.get_type_hints(hint, include_extras=True).values()
    elif type(hint).__name__ == "TypeAliasType":
        inner.append(hint.__value__)
    return any(needs_pydantic(one, (*seen, hint)) for one in inner)


class PydanticParameters:
    """Describes and validates some of a function's parameters."""

    def __init__(self, hints: Mapping[str, Any]) -> None:
        """Raises TypeError for a type that Pydantic cannot check."""
        import pydantic

        try:
            self._adapters = {name: pydantic.TypeAdapter(hint) for name, hint in hints.items()}
        except pydantic.PydanticUserError as error:
            raise _unusable(error.message) from error

    def add_to_schema(self, schema: dict[str, Any]) -> None:
        """Put these parameters' schemas into the function's. Raises TypeError."""
        import pydantic

        wanted: Any = [(name, "validation", adapter) for name, adapter in self._adapters.items()]
        suffix = ""
        while True:
            try:
                schemas, shared = pydantic.TypeAdapter.json_schemas(
                    wanted, ref_template=f"#/$defs/{{model}}{suffix}"
                )
            except pydantic.PydanticUserError as error:
                raise _unusable(error.message) from error
            definitions = {name + suffix: one for name, one in shared.get("$defs", {}).items()}
            # Another parameter may have a type of the same name.
            if definitions.keys().isdisjoint(schema.get("$defs", ())):
                break
            suffix += "_"
        schema["properties"] |= {name: one for (name, _), one in schemas.items()}
        if definitions:
            schema["$defs"] = schema.get("$defs", {}) | definitions

    def validate(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return these parameters' values. Raises msgspec.ValidationError with every problem."""
        import pydantic

        values, problems = {}, list[str]()
        for name, adapter in self._adapters.items():
            if name in arguments:
                try:
                    # From JSON, in which even a strict model takes a date as a string.
                    values[name] = adapter.validate_json(msgspec.json.encode(arguments[name]))
                except pydantic.ValidationError as error:
                    problems += (_describe(name, one["loc"], one["msg"]) for one in error.errors())
        if len(problems) > _MAX_ERRORS:
            problems[_MAX_ERRORS:] = [f"and {len(problems) - _MAX_ERRORS} more"]
        if problems:
            raise msgspec.ValidationError("; ".join(problems))
        return values


def _describe(name: str, place: tuple[int | str, ...], message: str) -> str:
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)
    return f"{message} - at `$.{name}{path}`"


def _unusable(message: str) -> TypeError:
    return TypeError(message.partition("\n")[0].rstrip("."))
