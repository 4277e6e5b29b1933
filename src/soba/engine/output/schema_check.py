"""Refusing a JSON Schema that is malformed, too large, or not complete in itself."""

import functools
import graphlib
import re
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import msgspec

from soba.core.errors import ConfigError
from soba.core.formatting import one_line

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

MAX_SCHEMA_BYTES = 64 << 10
MAX_DEPTH = 64
"""Of the objects and arrays in a schema, and in an answer."""

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_APPLIED_IN_PLACE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")


def is_too_deep(value: Any) -> bool:
    """Whether JSON is nested more than `MAX_DEPTH` levels."""
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            inner
            for outer in level
            if isinstance(outer, dict | list)
            for inner in (outer.values() if isinstance(outer, dict) else outer)
        ]
    return any(isinstance(inner, dict | list) for inner in level)


def encode_schema(schema: dict[str, Any]) -> bytes:
    """Return `schema` as JSON. Raises ConfigError if it is not JSON, or is past a limit."""
    try:
        encoded = msgspec.json.encode(schema)
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"The output schema is not JSON: {error}.") from None
    if len(encoded) > MAX_SCHEMA_BYTES:
        raise ConfigError(
            f"The output schema has {len(encoded):,} bytes, and the limit is {MAX_SCHEMA_BYTES:,}."
        )
    if is_too_deep(schema):
        raise ConfigError(f"The output schema is nested more than {MAX_DEPTH} levels deep.")
    return encoded


def dialect_of(schema: dict[str, Any]) -> "type[Validator]":
    """The validator class for the draft that `schema` names, by default 2020-12."""
    import jsonschema

    return jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)


def check_schema(schema: dict[str, Any]) -> None:
    """Raise ConfigError unless answers can be validated against `schema`. Nothing is fetched."""
    import jsonschema
    import referencing.exceptions

    try:
        graphlib.TopologicalSorter(_walk(schema)).prepare()
    except jsonschema.SchemaError as error:
        problem = f"is invalid at {error.json_path}: {error.message}"
    except referencing.exceptions.Unresolvable as error:
        problem = f"refers to {error.ref}, which is not inside it"
    except graphlib.CycleError:
        problem = "has a `$ref` that leads back to itself with no property or item in between"
    except (re.error, OverflowError) as error:
        problem = f"has a pattern that Python's `re` cannot read: {error}"
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        problem = f"is invalid: {error}"
    else:
        return
    raise ConfigError(f"The output schema {one_line(problem, 400)}.")


def _walk(schema: dict[str, Any]) -> dict[int, list[int]]:
    """Check each subschema, and return the ids of those that it applies to the same value."""
    import jsonschema
    import referencing.jsonschema

    if not isinstance(schema.get("$schema", ""), str):
        raise ValueError("`$schema` is not a string")
    if (dialect := dialect_of(schema)) is jsonschema.Draft3Validator:
        raise ValueError("draft 3 is not supported")
    draft = referencing.jsonschema.specification_with(dialect.META_SCHEMA["$schema"])
    # With an empty registry, a reference to anything outside the schema fails, unfetched.
    registry: referencing.Registry[Any] = referencing.Registry()
    graph: dict[int, list[int]] = {}
    # With formats, an unreadable pattern would be reported without the reason.
    check = functools.partial(dialect.check_schema, format_checker=None)  # type: ignore[call-arg]
    check(schema)
    targets: list[tuple[Any, Any]] = []

    def visit(node: Any, resolver: Any) -> None:
        if not isinstance(node, dict) or id(node) in graph:
            return
        _compile_patterns(node)
        graph[id(node)] = [id(inner) for inner in _applied_in_place(node)]
        for keyword in node.keys() & _REFERENCES:
            target = resolver.lookup(node[keyword])
            graph[id(node)].append(id(target.contents))
            targets.append((target.contents, target.resolver))
        for inner in draft.subresources_of(node):
            if isinstance(inner, dict):
                visit(inner, resolver.in_subresource(draft.create_resource(inner)))

    visit(schema, registry.resolver_with_root(draft.create_resource(schema)))
    for node, resolver in targets:  # it grows meanwhile
        if id(node) not in graph:  # under a keyword that the draft does not know
            check(node)
            visit(node, resolver)
    return graph


def _applied_in_place(node: dict[str, Any]) -> Iterator[Any]:
    for keyword in node.keys() & _APPLIED_IN_PLACE:
        yield from node[keyword] if isinstance(node[keyword], list) else [node[keyword]]
    for keyword in node.keys() & {"dependentSchemas", "dependencies"}:
        yield from node[keyword].values()


def _compile_patterns(node: dict[str, Any]) -> None:
    with warnings.catch_warnings(action="ignore"):
        for pattern in (node.get("pattern", ""), *node.get("patternProperties", ())):
            re.compile(pattern)
