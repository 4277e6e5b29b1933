"""Reducing a JSON Schema to what providers can enforce, and undoing that in an answer.

The model is shown the whole schema, and its answer is validated against the whole. So what is left
out here is still required, and is only not guaranteed while the model writes.
"""

import graphlib
import re
from collections.abc import Iterator
from typing import Any

from soba.core.output_spec import NativeSchema

WRAPPER_KEY = "final_output"
"""The one property of the object that stands in for a root which is not an object."""

_Schema = dict[str, Any]
_NULL = {"type": "null"}
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
# Beside `properties`, each of these can call for a property that is not listed there.
_OPENS_OBJECT = frozenset(
    {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "dependencies"}
    | {"dependentRequired", "patternProperties", "minProperties", "unevaluatedProperties"}
)


class ReducedSchema:
    """A checked schema's structure: types, properties, items, enums, unions and references."""

    def __init__(self, schema: _Schema) -> None:
        self._source = schema
        self._is_closed = True
        self._names: dict[str, str] = {}
        """For each reference in the source, the name of its definition here."""
        self._pending: list[tuple[str, Any]] = []
        self._definitions: dict[str, _Schema] = {}
        self._root = self._reduce(schema)
        for name, target in self._pending:  # it grows meanwhile
            self._definitions[name] = self._reduce(target)
        while "$ref" in self._root:
            self._root = self._definitions[_name_in(self._root)]
        self._is_wrapped = self._root.get("type") != "object"

    def native(self) -> NativeSchema:
        """The forms to send to providers."""
        root = self._root
        if self._is_wrapped:
            root = _closed_object({WRAPPER_KEY: root}, [WRAPPER_KEY])
        uses = {name: set(_references(node)) for name, node in self._definitions.items()}
        used = list(dict.fromkeys(_references(root)))
        for name in used:  # it grows meanwhile
            used += sorted(uses[name].difference(used))
        try:
            graphlib.TopologicalSorter(uses).prepare()
            is_recursive = False
        except graphlib.CycleError:
            is_recursive = True
        schema, strict = root, self._strict(root)
        if used:
            schema = schema | {"$defs": {name: self._definitions[name] for name in used}}
            strict["$defs"] = {name: self._strict(self._definitions[name]) for name in used}
        return NativeSchema(schema, strict if self._is_closed else None, is_recursive)

    def restore(self, answer: Any) -> Any:
        """Take from an answer the wrapper, and the nulls that stand for absent properties."""
        if self._is_wrapped and isinstance(answer, dict) and answer.keys() == {WRAPPER_KEY}:
            answer = answer[WRAPPER_KEY]
        return self._without_nulls(answer, [self._root])

    def _reduce(self, node: Any) -> _Schema:
        if not isinstance(node, dict) or ("$id" in node and node is not self._source):
            return self._anything()
        reduced = self._structure(node)
        # OpenAI refuses any keyword beside `$ref`.
        if isinstance(node.get("description"), str) and "$ref" not in reduced:
            return reduced | {"description": node["description"]}
        return reduced

    def _structure(self, node: _Schema) -> _Schema:
        if "const" in node or "enum" in node:
            return self._enum([node["const"]] if "const" in node else node["enum"])
        if "properties" not in node:
            if "$ref" in node:
                return self._reference(node["$ref"])
            if len(node.get("allOf", ())) == 1 and "type" not in node:
                return self._reduce(node["allOf"][0])
            if (branches := node.get("anyOf") or node.get("oneOf")) and "items" not in node:
                return _union([self._reduce(branch) for branch in branches])
        implied = "object" if "properties" in node else "array" if "items" in node else []
        kinds = node.get("type", implied)
        kinds = [kinds] if isinstance(kinds, str) else kinds
        return _union([self._of_type(kind, node) for kind in kinds]) if kinds else self._anything()

    def _of_type(self, kind: str, node: _Schema) -> _Schema:
        if kind == "array":
            items = None if "prefixItems" in node else node.get("items")
            return {"type": "array", "items": self._reduce(items)}
        if kind != "object":
            return {"type": kind}
        listed, required = node.get("properties", {}), node.get("required", [])
        properties = {name: self._reduce(one) for name, one in listed.items() if one is not False}
        others = node.get("additionalProperties", not listed)
        is_listed = others is False and properties.keys() >= set(required)
        if is_listed and not node.keys() & _OPENS_OBJECT:
            return _closed_object(properties, required)
        self._is_closed = False
        is_typed = isinstance(others, dict) and "patternProperties" not in node
        others = self._reduce(others) if is_typed else True
        return _closed_object(properties, required) | {"additionalProperties": others}

    def _enum(self, values: list[Any]) -> _Schema:
        by_type: dict[str, list[Any]] = {}
        for value in values:
            by_type.setdefault(_JSON_TYPES.get(type(value), ""), []).append(value)
        if "" in by_type or not values:
            return self._anything()
        return _union(
            [_NULL if k == "null" else {"type": k, "enum": v} for k, v in by_type.items()]
        )

    def _reference(self, reference: str) -> _Schema:
        if reference not in self._names:
            match reference.split("/"):
                case ["#"]:
                    label, target = "root", self._source
                case ["#", "$defs" | "definitions" as group, label] if isinstance(
                    self._source.get(group), dict
                ):
                    target = self._source[group].get(label)
                case _:
                    return self._anything()
            name = f"{re.sub('[^A-Za-z0-9]', '', label)[:40]}_{len(self._names)}"
            self._names[reference] = name
            self._pending.append((name, target))
        return {"$ref": f"#/$defs/{self._names[reference]}"}

    def _anything(self) -> _Schema:
        self._is_closed = False
        return {}

    def _strict(self, node: _Schema) -> _Schema:
        strict = dict(node)
        if "anyOf" in node:
            strict["anyOf"] = [self._strict(branch) for branch in node["anyOf"]]
        if "items" in node:
            strict["items"] = self._strict(node["items"])
        if "properties" in node:
            strict["required"] = list(node["properties"])
            strict["properties"] = {
                name: _union([self._strict(inner), _NULL])
                if self._null_means_absent(node, name)
                else self._strict(inner)
                for name, inner in node["properties"].items()
            }
        return strict

    def _null_means_absent(self, node: _Schema, name: str) -> bool:
        if name in node["required"] or name not in node["properties"]:
            return False
        options = self._options([node["properties"][name]])
        return all(option.get("type", "null") != "null" for option in options)

    def _options(self, nodes: list[_Schema]) -> list[_Schema]:
        """The schemas that `nodes` offer a choice of, through their unions and references."""
        pending, seen, options = list(nodes), set(), []
        while pending:
            if id(node := pending.pop()) in seen:
                continue
            seen.add(id(node))
            if "$ref" in node:
                pending.append(self._definitions[_name_in(node)])
            elif "anyOf" in node:
                pending += node["anyOf"]
            else:
                options.append(node)
        return options

    def _without_nulls(self, value: Any, nodes: list[_Schema]) -> Any:
        if isinstance(value, list):
            items = [node["items"] for node in self._options(nodes) if "items" in node]
            return [self._without_nulls(item, items) for item in value]
        if not isinstance(value, dict):
            return value
        # In strict mode an object has all the properties of its branch of a union, and no others.
        shapes = [
            node
            for node in self._options(nodes)
            if "properties" in node and node["properties"].keys() == value.keys()
        ]
        return {
            name: self._without_nulls(inner, [shape["properties"][name] for shape in shapes])
            for name, inner in value.items()
            if not (inner is None and shapes)
            or not all(self._null_means_absent(shape, name) for shape in shapes)
        }


def _closed_object(properties: dict[str, _Schema], required: list[str]) -> _Schema:
    shape = {"type": "object", "properties": properties, "required": required}
    return shape | {"additionalProperties": False}


def _union(branches: list[_Schema]) -> _Schema:
    flat = [inner for branch in branches for inner in branch.get("anyOf", [branch])]
    return {"anyOf": flat} if len(flat) > 1 else flat[0]


def _name_in(reference: _Schema) -> str:
    return str(reference["$ref"]).rpartition("/")[2]


def _references(node: Any) -> Iterator[str]:
    """The names of the definitions that a reduced schema refers to directly."""
    if not isinstance(node, dict):
        return
    if "$ref" in node:
        yield _name_in(node)
    inside = [*node.get("anyOf", ()), *node.get("properties", {}).values()]
    for inner in (*inside, node.get("items"), node.get("additionalProperties")):
        yield from _references(inner)
