"""Tools that the embedding app supplies: typed functions, or a schema with a function."""

import asyncio
import concurrent.futures
import contextvars
import functools
import inspect
import re
import threading
import types
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import msgspec

from soba.core import protocols
from soba.core.errors import ConfigError, ToolError
from soba.core.protocols import ToolContext, ToolResult, ToolSpec

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

    from soba.engine.pydantic_parameters import PydanticParameters

_ArgumentBinder = Callable[[dict[str, Any]], Callable[[], Any]]
"""Validates a model's arguments, and returns the tool's function with them bound."""


class Tool:
    """A tool with an explicit JSON Schema.

    `parameters` describes an object. Arguments that satisfy it reach `function`, sync or async,
    as keywords. Calls of a `read_only` tool may run at the same time as other read-only calls.
    """

    __slots__ = ("_tool",)

    def __init__(
        self,
        name: str,
        description: str,
        parameters: Mapping[str, Any],
        function: Callable[..., Any],
        *,
        read_only: bool = False,
    ) -> None:
        _check_name(name)
        _check_function(name, function)
        if not isinstance(description, str):
            raise ConfigError(f"The description of the tool {name} must be a string.")
        schema = _copy_schema(name, parameters)
        bind = functools.partial(_bind_by_schema, _make_validator(name, schema), function)
        self._tool = _AppTool(ToolSpec(name, description, schema), bind, function, read_only)

    def __repr__(self) -> str:
        return f"<soba.Tool {self._tool.spec.name}>"


def adapt_app_tool(tool: Tool | Callable[..., Any]) -> protocols.ToolProtocol:
    """Adapt an app's `Tool` or typed function to the interface that the loop calls.

    Raises ConfigError if no model could use it.
    """
    return tool._tool if isinstance(tool, Tool) else _from_function(tool)


class _AppTool:
    """An app's function behind `ToolProtocol`."""

    def __init__(
        self, spec: ToolSpec, bind: _ArgumentBinder, function: Callable[..., Any], read_only: bool
    ) -> None:
        self.spec = spec
        self.read_only = read_only
        self._bind = bind
        self._is_async = inspect.iscoroutinefunction(function)

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        """Validate the arguments, call the function, and return its value for the model."""
        from soba.engine.app_tool_results import to_tool_result

        call = self._bind(arguments)
        try:
            value = call() if self._is_async else await run_in_daemon_thread(call)
            if inspect.isawaitable(value):
                value = await value
        except (Exception, SystemExit) as error:
            raise _as_tool_error(error) from error
        return to_tool_result(value)


def _as_tool_error(error: BaseException) -> ToolError:
    if isinstance(error, ToolError):
        return ToolError(str(error))
    return ToolError(f"{type(error).__name__}: {error}".removesuffix(": "))


async def run_in_daemon_thread(call: Callable[[], Any]) -> Any:
    """Run a blocking call in a new daemon thread. Whatever it raises becomes a ToolError.

    Unlike a pool's thread, a daemon delays neither the event loop's shutdown nor the process's
    exit.
    """
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def work() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:  # wrapped, as a future cannot carry StopIteration
                future.set_exception(_as_tool_error(error))

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    return await asyncio.wrap_future(future)


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        raise ConfigError(
            f"{name!r} cannot be a tool's name: use 1 to 64 ASCII letters, digits, _ or -. "
            "soba.Tool can give a function another name."
        )


def _check_function(name: str, function: object) -> None:
    if not callable(function):
        raise ConfigError(f"The tool {name} needs a function, not {type(function).__name__}.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigError(f"The tool {name} is a generator. It must return its result.")


def _copy_schema(name: str, parameters: object) -> dict[str, Any]:
    """Check and copy a tool's schema, so that the app's later changes do not reach the model."""
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise ConfigError(f'The parameters of the tool {name} must be a schema of type "object".')
    try:
        schema = msgspec.json.decode(msgspec.json.encode(dict(parameters)))
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"The schema of the tool {name} is not JSON: {error}") from None
    # Some providers refuse a schema that lacks either of these.
    return {"type": "object", "properties": {}, **schema}


def _make_validator(name: str, schema: dict[str, Any]) -> "Validator":
    import jsonschema
    import referencing
    import referencing.exceptions
    import referencing.jsonschema

    def follow_references(resource: referencing.Resource[Any], resolver: Any) -> None:
        if isinstance(resource.contents, dict) and "$ref" in resource.contents:
            resolver.lookup(resource.contents["$ref"])
        for inner in resource.subresources():
            follow_references(inner, resolver.in_subresource(inner))

    # With an empty registry, a reference to anything outside the schema fails, unfetched.
    registry: referencing.Registry[Any] = referencing.Registry()
    try:
        jsonschema.validate(schema.get("$schema", ""), {"type": "string"})
        dialect = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        dialect.check_schema(schema)
        root = referencing.jsonschema.specification_with(
            dialect.META_SCHEMA["$schema"]
        ).create_resource(schema)
        follow_references(root, registry.resolver_with_root(root))
    except (jsonschema.SchemaError, jsonschema.ValidationError) as error:
        raise ConfigError(
            f"The schema of the tool {name} is invalid at {error.json_path}: {error.message}"
        ) from None
    except referencing.exceptions.Unresolvable as error:
        raise ConfigError(
            f"The schema of the tool {name} refers to {error.ref}, which is not inside it."
        ) from None
    return dialect(schema, registry=registry)


def _bind_by_schema(
    validator: "Validator", function: Callable[..., Any], arguments: dict[str, Any]
) -> Callable[[], Any]:
    from jsonschema.exceptions import best_match

    if error := best_match(validator.iter_errors(arguments)):
        raise msgspec.ValidationError(f"{error.message} - at `{error.json_path}`")
    return functools.partial(function, **arguments)


def _from_function(function: Callable[..., Any]) -> _AppTool:
    import docstring_parser

    from soba.engine.pydantic_parameters import PydanticParameters, needs_pydantic

    # What a partial has filled in is the app's choice, which the model must not see or override.
    inner, filled = function, set[str]()
    while isinstance(inner, functools.partial):
        filled.update(inner.keywords)
        inner = inner.func
    name = getattr(function, "__name__", None) or getattr(inner, "__name__", type(inner).__name__)
    _check_function(name, function)
    _check_name(name)

    try:
        signature = inspect.signature(function)
        parameters = [p for p in signature.parameters.values() if p.name not in filled]
        fields = [_struct_field(parameter, inner) for parameter in parameters]
        hints = {field: hint for field, hint, _ in fields if needs_pydantic(hint)}
        fields = [(field, Any if field in hints else hint, rest) for field, hint, rest in fields]
        struct = msgspec.defstruct(name, fields, kw_only=True, forbid_unknown_fields=True)
        schema = _schema_of(struct)
        if pydantic_parameters := PydanticParameters(hints) if hints else None:
            pydantic_parameters.add_to_schema(schema)
    except (TypeError, ValueError, NameError, AttributeError, SyntaxError) as error:
        raise ConfigError(
            f"The function {name} cannot be a tool: {error}. "
            "Give each parameter a type that JSON can express, or use soba.Tool."
        ) from None

    docstring = docstring_parser.parse(inspect.getdoc(inner) or "")
    descriptions = {entry.arg_name: entry.description for entry in docstring.params}
    for parameter in parameters:
        _complete_property(
            schema["properties"][parameter.name], parameter, descriptions.get(parameter.name)
        )
    spec = ToolSpec(name, (docstring.description or "").strip(), schema)
    bind = functools.partial(_bind_by_types, struct, pydantic_parameters, parameters, function)
    return _AppTool(spec, bind, function, read_only=False)


def _struct_field(parameter: inspect.Parameter, owner: Callable[..., Any]) -> tuple[str, Any, Any]:
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise TypeError(f"`{parameter}` has no fixed name")
    if parameter.annotation is parameter.empty:
        raise TypeError(f"`{parameter.name}` has no type")
    # Hints are resolved singly, as those of the result and of filled parameters need not resolve.
    holder = types.SimpleNamespace(__annotations__={parameter.name: parameter.annotation})
    code = inspect.unwrap(owner if inspect.isroutine(owner) else type(owner).__call__)
    names = getattr(inspect.unwrap(owner), "__globals__", None) or getattr(code, "__globals__", {})
    hint = typing.get_type_hints(holder, names, include_extras=True)[parameter.name]
    required = parameter.default is parameter.empty
    return parameter.name, hint, msgspec.NODEFAULT if required else msgspec.UNSET


def _schema_of(struct: type[msgspec.Struct]) -> dict[str, Any]:
    (reference,), definitions = msgspec.json.schema_components([struct])
    schema: dict[str, Any] = definitions.pop(reference["$ref"].rpartition("/")[2])
    del schema["title"]
    return schema | ({"$defs": definitions} if definitions else {})


def _complete_property(
    schema: dict[str, Any], parameter: inspect.Parameter, description: str | None
) -> None:
    """Add a parameter's description, default and any missing type to its property's schema."""
    if description:
        schema.setdefault("description", " ".join(description.split()))
    if parameter.default is not parameter.empty:
        with suppress(TypeError):  # a sentinel, which JSON cannot express
            schema["default"] = msgspec.json.decode(msgspec.json.encode(parameter.default))
    # msgspec gives a Literal no type, and some providers refuse a property without one.
    for kind, name in ((str, "string"), (int, "integer")):
        if {type(choice) for choice in schema.get("enum", ())} == {kind}:
            schema.setdefault("type", name)


def _bind_by_types(
    struct: type[msgspec.Struct],
    pydantic_parameters: "PydanticParameters | None",
    parameters: list[inspect.Parameter],
    function: Callable[..., Any],
    arguments: dict[str, Any],
) -> Callable[[], Any]:
    given = msgspec.convert(arguments, struct, strict=False, str_keys=True)
    values = {name: getattr(given, name) for name in arguments}
    if pydantic_parameters:
        values |= pydantic_parameters.validate(arguments)
    positional = [values.pop(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_ONLY]
    return functools.partial(function, *positional, **values)
