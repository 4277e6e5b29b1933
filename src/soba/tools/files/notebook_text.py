"""A Jupyter notebook as text: its cells' sources, and what can be read of their outputs."""

import json
import re
from typing import Any

import msgspec

from soba.core.text import head_and_tail

_MAX_OUTPUT_BYTES = 4000
"""For all the outputs of one cell."""
_TEXT_TYPES = ("text/plain", "text/markdown", "text/latex", "application/json", "text/html")

_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*\x07?|[ -/]*[0-~])?")
_DATA_URI = re.compile(r"(?<=;base64,)[A-Za-z0-9+/=]{200,}")
_BARE_BASE64 = re.compile(
    r"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{200,}={0,2}|(?:^[A-Za-z0-9+/]{60,76}\n){4,}", re.M
)
_OBJECT_REPR = re.compile(r"<[\w.]+ (?:object|at 0x\w+)[^<>\n]*>")

_Multiline = str | list[str]


class _Output(msgspec.Struct):
    output_type: str = ""
    name: str = ""
    text: _Multiline = ""
    data: dict[str, Any] = {}
    ename: str = ""
    evalue: str = ""
    traceback: list[str] = []


class _Cell(msgspec.Struct):
    cell_type: str
    source: _Multiline = ""
    outputs: list[Any] | None = None


class _Notebook(msgspec.Struct):
    cells: list[_Cell]


def notebook_text(data: bytes) -> str | None:
    """Render a notebook, or return None if `data` is not one in format 4.

    Sources are verbatim, so that they can be copied into `edit`, except for long data URIs.
    """
    try:
        # Unlike msgspec, `json` accepts the NaN that Python writes into outputs.
        cells = msgspec.convert(json.loads(data), _Notebook).cells
    except (ValueError, RecursionError):
        return None
    parts = []
    for number, cell in enumerate(cells, 1):
        parts.append(f"[cell {number}: {cell.cell_type}]\n")
        parts.append(_end_line(_DATA_URI.sub("[base64 omitted]", "".join(cell.source))))
        parts.append(_end_line(head_and_tail(_outputs(cell.outputs or []), _MAX_OUTPUT_BYTES)))
    return "".join(parts) or "[The notebook has no cells.]"


def _outputs(outputs: list[Any]) -> str:
    """Render a cell's outputs. The pieces of one stream are joined, as a notebook shows them."""
    blocks: list[tuple[str, list[str]]] = []
    stream = None
    for item in outputs:
        try:
            output = msgspec.convert(item, _Output)
            header, text = _describe(output)
        except (ValueError, RecursionError):
            output, header, text = _Output(), "output: not valid", ""
        previous, stream = stream, output.name if output.output_type == "stream" else None
        if stream is None or stream != previous:
            blocks.append((header, []))
        blocks[-1][1].append(text)
    return "".join(f"[{header}]\n{_end_line(_clean(''.join(text)))}" for header, text in blocks)


def _describe(output: _Output) -> tuple[str, str]:
    """The header and the text of one output."""
    if output.output_type == "stream":
        return "stderr" if output.name == "stderr" else "output", "".join(output.text)
    if output.output_type == "error":
        text = _ESCAPE_SEQUENCE.sub("", "\n".join(output.traceback))
        if output.ename not in text or output.evalue not in text:
            text = f"{_end_line(text)}{output.ename}: {output.evalue}"
        return "error", text
    texts = [_as_text(kind, output.data[kind]) for kind in _TEXT_TYPES if kind in output.data]
    # Beside Markdown or HTML, the plain text is often only `<IPython.core.display.HTML object>`.
    text = next((text for text in texts if not _OBJECT_REPR.fullmatch(text)), "".join(texts[:1]))
    omitted = ", ".join(kind for kind in output.data if kind not in _TEXT_TYPES)
    return f"output: {omitted} omitted" if omitted else "output", text


def _as_text(kind: str, value: Any) -> str:
    if kind == "application/json":
        return json.dumps(value, ensure_ascii=False)
    return "".join(msgspec.convert(value, _Multiline))


def _clean(text: str) -> str:
    """Drop colour codes, base64, and all but the last frame of each progress line."""
    lines = _ESCAPE_SEQUENCE.sub("", text).split("\n")
    text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)
    text = _BARE_BASE64.sub(_omit_base64, _DATA_URI.sub("[base64 omitted]", text))
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f]", "", text).encode(errors="replace").decode()


def _omit_base64(match: re.Match[str]) -> str:
    """Keep a long number, a list of hashes or a DNA sequence: base64 has all three classes."""
    text = match[0]
    if not all(re.search(kind, text) for kind in ("[a-z]", "[A-Z]", "[0-9]")):
        return text
    return "[base64 omitted]\n" if text.endswith("\n") else "[base64 omitted]"


def _end_line(text: str) -> str:
    return text if not text or text.endswith("\n") else f"{text}\n"
