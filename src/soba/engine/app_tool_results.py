"""Turning what an app's function returns into a result for the model: text, JSON and images."""

import functools
import io
import sys
from typing import Any

import msgspec

from soba.core.errors import ToolError
from soba.core.images import media_type
from soba.core.protocols import ToolResult

_BYTES = (bytes, bytearray, memoryview)
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")
_SIGNATURE_BYTES = 12


def to_tool_result(value: Any) -> ToolResult:
    """Convert a function's return value. Raises ToolError if it is not JSON or past a limit.

    Each image in it, at any depth, is taken out and leaves `[Image N]` in its place.
    """
    if isinstance(value, str):
        return ToolResult(value)
    found: list[bytes] = []
    try:
        rest = _take_images(value, found)
        if not found:
            return ToolResult(msgspec.json.encode(value, enc_hook=_as_json).decode())
        text = rest if isinstance(rest, str) else msgspec.json.encode(rest).decode()
    except (TypeError, ValueError, RecursionError) as error:
        raise ToolError(f"The tool ran, but its result is not JSON: {error}") from error
    from soba.engine.remote.tool_images import parse_tool_images

    try:
        return ToolResult(text, images=parse_tool_images(found))
    except ValueError as error:
        raise ToolError(f"The tool ran, but {error}.") from error


def _is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class that no value can have unless the app has imported its module."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _as_json(value: Any, mode: str = "json") -> Any:
    """Convert a value of a type that msgspec does not know."""
    if _is_instance(value, "pydantic.main", "BaseModel"):
        # With aliases, the model reads the same names that it has to write.
        return value.model_dump(mode=mode, by_alias=True)
    if _is_instance(value, "PIL.Image", "Image"):
        picture = value if value.mode in _PNG_MODES else value.convert("RGBA")
        picture.save(file := io.BytesIO(), "PNG")
        return file.getvalue()
    return str(value)


def _take_images(value: Any, found: list[bytes]) -> Any:
    """Return `value` as plain data without its images, which are added to `found`."""

    def take(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: take(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [take(inner) for inner in item]
        if isinstance(item, _BYTES) and media_type(bytes(item[:_SIGNATURE_BYTES])):
            found.append(bytes(item))
            return f"[Image {len(found)}]"
        return item

    # Pydantic's JSON mode would refuse an image's bytes, which are not UTF-8.
    hook = functools.partial(_as_json, mode="python")
    return take(msgspec.to_builtins(value, builtin_types=_BYTES, enc_hook=hook))
