"""Reading the JSON in a model's answer."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from soba.core.json_values import MAX_JSON_VALUES, has_too_many_values
from soba.engine.output.schema_check import MAX_DEPTH, is_too_deep

MAX_ANSWER_BYTES = 1 << 20
_TOO_DEEP = f"The answer is nested more than {MAX_DEPTH} levels deep."


def read_json(answer: str, mask: Callable[[str], str]) -> Any:
    """Return the answer's JSON, with `mask` applied to every string in it.

    It is the whole answer, its one code block of JSON, or all that follows an introduction.
    Raises ValueError, with a message for the model.
    """
    if len(answer.encode(errors="replace")) > MAX_ANSWER_BYTES:
        raise ValueError(f"The answer is over {MAX_ANSWER_BYTES >> 20} MiB.")
    if not (text := answer.removeprefix("\ufeff").strip()):
        raise ValueError("There was no answer.")
    values, problem = [], ""
    for part in [*_code_blocks(text)] or [_after_introduction(text)]:
        if has_too_many_values(part):
            raise ValueError(f"The answer holds over {MAX_JSON_VALUES:,} JSON values.")
        try:
            values.append(msgspec.json.decode(part))
        except RecursionError:
            raise ValueError(_TOO_DEEP) from None
        except ValueError as error:
            problem = str(error)
    if not values:
        raise ValueError(f"The answer is not JSON ({problem}).")
    if len(values) > 1:
        raise ValueError("The answer has several blocks of JSON, and must have one.")
    if is_too_deep(values[0]):
        raise ValueError(_TOO_DEEP)
    # The strings are masked once decoded, as an escape would hide a secret in the text.
    return _masked(values[0], mask)


def _code_blocks(text: str) -> Iterator[str]:
    """The contents of the fenced blocks. No line of JSON can begin with a fence."""
    if "\n" not in text and text.startswith("```"):
        yield text.strip("`").removeprefix("json")
        return
    block: list[str] | None = None
    for line in text.split("\n"):
        if not line.lstrip().startswith(("```", "~~~")):
            if block is not None:
                block.append(line)
        elif block is None:
            block = []
        else:
            yield "\n".join(block)
            block = None
    if block:
        yield "\n".join(block).rstrip("`")


def _after_introduction(text: str) -> str:
    """`text` from the object or array that begins a line or follows a colon, if words lead."""
    start = re.search(r"[:\n][ \t]*(?=[{\[])", text) if text[0] not in '{["' else None
    return text[start.end() :] if start else text


def _masked(value: Any, mask: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {mask(name): _masked(inner, mask) for name, inner in value.items()}
    if isinstance(value, list):
        return [_masked(item, mask) for item in value]
    return mask(value) if isinstance(value, str) else value
