"""Decoding a call's arguments, and undoing the mix-ups of JSON and text that models make."""

import json
from contextlib import suppress
from typing import Any

import msgspec

Schema = dict[str, Any]

_CONTAINERS = {"array": list, "object": dict}
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode
_MAX_DEPTH = 8
_MAX_LISTED_FIELDS = 30


def decode_arguments(text: str) -> dict[str, Any]:
    """Decode a call's JSON object, even if it was encoded twice.

    Raises msgspec.DecodeError or RecursionError.
    """
    try:
        return _decode_object(text)
    except msgspec.ValidationError:
        with suppress(msgspec.DecodeError):
            return _decode_object(msgspec.json.decode(text, type=str))
        raise


def fit_to_schema(arguments: dict[str, Any], schema: Schema) -> dict[str, Any]:
    """Decode JSON text where the schema wants an array or an object, and the reverse.

    A value that the schema may accept is never changed, nor is one whose type it leaves open.
    """
    fitted: dict[str, Any] = _fit(arguments, schema | {"type": "object"}, schema, _MAX_DEPTH)
    return fitted


def list_fields(schema: Schema) -> str:
    """Name a tool's fields, as in "path, limit?, edits?: [{old, new}]". `?` is optional."""
    properties, required = schema.get("properties"), schema.get("required")
    if not isinstance(properties, dict):
        return ""
    names = []
    for name, field in list(properties.items())[:_MAX_LISTED_FIELDS]:
        mark = "" if isinstance(required, list) and name in required else "?"
        items = field.get("items") if isinstance(field, dict) else None
        inner = list_fields(items) if isinstance(items, dict) else ""
        names.append(f"{name}{mark}: [{{{inner}}}]" if inner else name + mark)
    return ", ".join(names) + (", ..." if len(properties) > _MAX_LISTED_FIELDS else "")


def as_json_text(value: object) -> str:
    """Format a value that should have been sent as JSON text."""
    return json.dumps(value, indent=2, ensure_ascii=False)


def _fit(value: Any, schema: object, root: Schema, depth: int) -> Any:
    if not depth or not (field := _only_choice(schema, root)):
        return value
    kind = field["type"]
    if isinstance(value, str) and kind in _CONTAINERS:
        with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
            value = msgspec.json.decode(value, type=_CONTAINERS[kind])
    if isinstance(value, dict | list) and kind == "string":
        # Otherwise the model may have meant something else, such as several values.
        takes_json = "json" in f"{field.get('description')} {field.get('contentMediaType')}".lower()
        return as_json_text(value) if takes_json else value
    if isinstance(value, list) and "prefixItems" not in field:
        return [_fit(item, field.get("items"), root, depth - 1) for item in value]
    if isinstance(value, dict) and isinstance(properties := field.get("properties"), dict):
        return {
            key: _fit(item, properties.get(key), root, depth - 1) for key, item in value.items()
        }
    return value


def _only_choice(schema: Any, root: Schema) -> Schema | None:
    """The schema with its one type besides null, or None if it has several or does not say."""
    for _ in range(_MAX_DEPTH):
        match schema:
            case {"type": str()}:
                return dict(schema)
            case {"type": [str(kind), "null"] | ["null", str(kind)] | [str(kind)]}:
                return {**schema, "type": kind}
            case {"anyOf": [one, {"type": "null"}] | [{"type": "null"}, one]}:
                schema = {**schema, "anyOf": None, **one} if isinstance(one, dict) else None
            case {"$ref": str(reference)} if reference.startswith("#/"):
                schema = root
                for part in reference.split("/")[1:]:
                    schema = schema.get(part) if isinstance(schema, dict) else None
            case _:
                break
    return None
