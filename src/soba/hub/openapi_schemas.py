"""Turns the API's types into OpenAPI schemas from which generated clients get exact types.

msgspec describes what it would accept, so every field with a default is optional and states that
default. Generators need the two directions told apart, and some take a stated default to mean that
the field is always there.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec import NODEFAULT, inspect

from soba.core.events import AnyEvent, Event

_REF_PREFIX = "#/components/schemas/"
EVENT_SCHEMA = {"$ref": f"{_REF_PREFIX}Event"}

# Generated clients name their types after the components, so a released name never changes.
# Each key is a class whose name differs from its component's.
_COMPONENT_NAMES = {
    "AppToolResult": "ToolAnswer",
    "ChatCompletionRequest": "ChatRequest",
    "CreateRunRequest": "NewRun",
    "ErrorDetail": "Problem",
    "ErrorResponse": "Error",
    "MachineInfo": "Machine",
    "MachineList": "Machines",
    "PairMachineRequest": "Pairing",
    "PairMachineResponse": "Paired",
    "PairingLink": "Link",
    "PriceTier": "Tier",
    "ReceiptCheck": "Check",
    "RejectedRuntime": "PassedOver",
    "RuntimeChoice": "Choice",
    "RuntimeMatchResult": "Route",
    "RuntimeOffer": "Offer",
    "UnavailableRuntime": "Withheld",
}

# A hub passes a worker's events on as they are, and the first release's lack these fields.
_ABSENT_FROM_OLD_WORKERS = {
    "ApprovalRequest": {"host", "prefix", "can_save", "agent"},
    "MessageFinished": {"interrupted"},
    "ToolFinished": {"interrupted"},
    "UsageReported": {"estimated"},
}


def build_schemas(
    received: Iterable[Any], sent: Iterable[Any]
) -> tuple[dict[Any, Any], dict[str, Any]]:
    """Return the schema of each type that the hub receives or sends, and their components.

    A struct that goes both ways is described as it is received, which is true of both.
    """
    received, sent = list(received), [*sent, AnyEvent]
    kinds = [*received, *sent]
    schemas, by_class = msgspec.json.schema_components(kinds, ref_template="{name}")
    in_requests = _structs_in(received)
    for name, struct in _structs_in(sent).items():
        if name not in in_requests:
            required = by_class[name]["required"]
            required += (field for field in _always_sent(struct) if field not in required)
    for schema in by_class.values():
        for field, described in schema.get("properties", {}).items():
            _move_default(described, is_optional=field not in schema["required"])
    # `oneOf` is the form of a discriminated union that generators know best.
    union = schemas[-1]
    by_class["Event"] = {
        "description": "Something that happened in a run. Ignore any `type` that you do not know.",
        "oneOf": union["anyOf"],
        "discriminator": union["discriminator"],
    }
    components = {
        _component_name(name): _publish(schema, union) | {"title": _component_name(name)}
        for name, schema in by_class.items()
    }
    published = (_publish(schema, union) for schema in schemas)
    return dict(zip(kinds, published, strict=True)), components


def _structs_in(kinds: list[Any]) -> dict[str, inspect.StructType]:
    """Every struct that these types hold, at any depth, by its class's name."""
    found: dict[str, inspect.StructType] = {}
    pending: list[Any] = list(inspect.multi_type_info(kinds))
    while pending:
        node = pending.pop()
        if isinstance(node, inspect.StructType):
            if node.cls.__name__ in found:
                continue
            found[node.cls.__name__] = node
        if isinstance(node, inspect.Type | inspect.Field):
            pending += msgspec.structs.astuple(node)
        elif isinstance(node, tuple):
            pending += node
    return found


def _always_sent(struct: inspect.StructType) -> Iterator[str]:
    """The JSON names of the fields that every encoded `struct` has."""
    omits_defaults = struct.cls.__struct_config__.omit_defaults
    numbered = ("run_id", "seq", "time") if issubclass(struct.cls, Event) else ()
    for field in struct.fields:
        if field.encode_name in _ABSENT_FROM_OLD_WORKERS.get(struct.cls.__name__, ()):
            continue
        if field.default is not NODEFAULT or field.default_factory in (list, dict, set):
            if not omits_defaults or field.name in numbered:
                yield field.encode_name
        elif field.required or field.default_factory is not NODEFAULT:  # else it may be UNSET
            yield field.encode_name


def _move_default(field: dict[str, Any], *, is_optional: bool) -> None:
    """Take the `default` keyword out of a field's schema, and give it in words if it matters."""
    default = field.pop("default", None)
    if is_optional and default not in (None, (), [], {}, ""):
        sentence = f"By default, `{json.dumps(default)}`."
        field["description"] = f"{field.get('description', '')} {sentence}".lstrip()


def _component_name(class_name: str) -> str:
    return _COMPONENT_NAMES.get(class_name, class_name)


def _publish(node: Any, event_union: dict[str, Any]) -> Any:
    """Copy part of a schema, with components' paths for class names, and open objects marked."""
    if isinstance(node, list):
        return [_publish(item, event_union) for item in node]
    if not isinstance(node, dict):
        return node
    if node == event_union:
        return EVENT_SCHEMA
    copy = {key: _publish(value, event_union) for key, value in node.items()}
    if "$ref" in node:
        copy["$ref"] = _REF_PREFIX + _component_name(node["$ref"])
    if "propertyName" in node:
        mapping = node["mapping"].items()
        copy["mapping"] = {tag: _REF_PREFIX + _component_name(name) for tag, name in mapping}
    # openapi-typescript takes a bare `object` for an empty one.
    if node.get("type") == "object" and "properties" not in node:
        copy.setdefault("additionalProperties", True)
    return copy
