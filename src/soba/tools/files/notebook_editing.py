"""Editing a Jupyter notebook through the text of its cells, so that its JSON stays valid."""

import json
import os
import re
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec

from soba.core.errors import ToolError
from soba.core.secrets import Secrets
from soba.tools.files.content import with_lf
from soba.tools.files.replacement import Replacement, replace_text

_HEADER = re.compile(rb"^\[cell(?: (\d{1,9}))?: (code|markdown|raw)\]$", re.MULTILINE)
_FIRST_FORMAT_WITH_IDS = (4, 5)


class _Cell(msgspec.Struct):
    cell_type: str
    source: str | list[str] = ""

    @property
    def text(self) -> bytes:
        return with_lf("".join(self.source).encode())

    @property
    def ending(self) -> bytes:
        """The line break that `read` adds to a source whose last line has none."""
        return b"\n" if self.text[-1:] not in (b"", b"\n") else b""


class _Notebook(msgspec.Struct):
    cells: list[_Cell]
    nbformat: int = 4
    nbformat_minor: int = 0


class _Section(NamedTuple):
    """A header and the text under it. `position` is its number from 0, or -1 if it has none."""

    position: int
    kind: str
    body: bytes


class NotebookSources:
    """A notebook's cells as one text, each under the header that `read` gives it.

    A change to that text is a change to the cells: a new header starts a cell, and a cell goes
    with its header. Cells that stay the same keep their bytes.
    """

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._json = data.decode()
        # Unlike msgspec, `json` accepts the NaN that Python writes into outputs.
        self._notebook = msgspec.convert(json.loads(data), _Notebook)
        self._cells = self._notebook.cells
        self.text = b"".join(
            b"[cell %d: %b]\n%b" % (number, cell.cell_type.encode(), cell.text + cell.ending)
            for number, cell in enumerate(self._cells, 1)
        )
        self._headers = [match.span() for match in _HEADER.finditer(self.text)]
        if len(self._headers) != len(self._cells):
            # A source that quotes a header cannot be told from two cells, so only JSON is matched.
            self.text, self._headers = b"", []

    @classmethod
    def parse(cls, data: bytes) -> "NotebookSources | None":
        """The sources of the notebook in `data`, or None if it is not one."""
        try:
            return cls(data)
        except (ValueError, RecursionError):
            return None

    def replace(
        self, path: str, replacement: Replacement, secrets: Secrets, hint_bytes: int
    ) -> tuple[bytes, str]:
        """Return the notebook after a replacement, and a phrase that says where it was made.

        Text that no source has is looked for in the JSON, where the metadata is.
        """
        old = with_lf(replacement.old.encode())
        in_sources = any(old in cell.text for cell in self._cells) or _HEADER.search(old)
        if not self.text or (not in_sources and old in with_lf(self._data)):
            data, _ = replace_text(path, self._data, replacement, secrets, hint_bytes)
            require_notebook(path, data)
            return data, "in the notebook's JSON"
        text, offsets = replace_text(
            path, self.text, replacement, secrets, hint_bytes, self._keeps_headers_whole
        )
        cell = bisect_right(self._headers, offsets[0], key=lambda span: span[0])
        where = f"in cell {cell}" if len(offsets) == 1 else f"in {len(offsets)} places"
        return self._with_text(text), where

    def patch(self, path: str, apply: Callable[[bytes], bytes]) -> bytes:
        """Return the notebook after `apply` has changed its sources, or else its JSON."""
        try:
            return self._with_text(apply(self.text))
        except ToolError:
            with suppress(ToolError):
                require_notebook(path, data := apply(self._data))
                return data
            raise

    def _with_text(self, text: bytes) -> bytes:
        """Return the notebook's bytes with the cells that `text` describes. Raises ToolError."""
        before_first, *parts = _HEADER.split(text)
        if not self.text or before_first.strip() or self._has_joined_header(text):
            raise ToolError(
                "Each cell starts with a line of its own, such as [cell 1: code] or, for a new "
                "one, [cell: markdown]. Nothing was changed."
            )
        spans, margin = self._locate_cells()
        sections = [
            _Section(int(number or 0) - 1, kind.decode(), body[1:])
            for number, kind, body in zip(parts[::3], parts[1::3], parts[2::3], strict=True)
        ]
        cells = []
        for section, origin in zip(sections, self._origins(sections), strict=True):
            source = section.body.removesuffix(b"\n")
            if origin is None:
                cells.append(_format_cell(self._new_cell(section.kind), source, margin))
                continue
            cell, raw = self._cells[origin], self._json[slice(*spans[origin])]
            if cell.text.endswith(b"\n"):
                source = section.body
            cells.append(
                raw if source == cell.text else _format_cell(json.loads(raw), source, margin)
            )
        before, after = self._json[: spans[0][0]], self._json[spans[-1][1] :]
        # A lone surrogate in an output goes back to being the escape that it was.
        return (before + f",{margin}".join(cells) + after).encode(errors="backslashreplace")

    def _origins(self, sections: list[_Section]) -> list[int | None]:
        """The index of the cell whose outputs and metadata each section keeps, if there is one.

        The text counts before the number, since a model that adds a cell often renumbers others.
        """
        cells = [
            _Section(index, cell.cell_type, cell.text + cell.ending)
            for index, cell in enumerate(self._cells)
        ]
        origins: list[int | None] = [None] * len(sections)
        for key in (tuple, attrgetter("kind", "body"), attrgetter("kind", "position")):
            taken = set(origins)
            free = {key(cell): cell.position for cell in cells if cell.position not in taken}
            for index, section in enumerate(sections):
                if origins[index] is None:
                    origins[index] = free.pop(key(section), None)
        return origins

    def _has_joined_header(self, text: bytes) -> bool:
        """Whether a cell's header is still in `text`, but no longer on a line of its own."""
        headers = {self.text[start:end] for start, end in self._headers}
        gone = headers - {match[0] for match in _HEADER.finditer(text)}
        return any(text.count(header) >= self.text.count(header) for header in gone)

    def _keeps_headers_whole(self, start: int, end: int) -> bool:
        """Whether a match cuts no header, as `1` or `code` alone would."""
        for edge in (start, end):
            first, last = self._headers[bisect_right(self._headers, edge, key=lambda h: h[0]) - 1]
            if first < edge < last:
                return False
        return True

    def _locate_cells(self) -> tuple[list[tuple[int, int]], str]:
        """Where each cell starts and ends in the JSON, and the whitespace before the first."""
        decoder, comma = json.JSONDecoder(), re.compile(r"\s*,\s*")
        # Metadata can have a key of that name too.
        for opening in re.finditer(r'"cells"\s*:\s*\[(\s*)(?=\{)', self._json):
            spans, cells, start = [], [], opening.end()
            with suppress(ValueError):
                while True:
                    cell, end = decoder.raw_decode(self._json, start)
                    spans.append((start, end))
                    cells.append(msgspec.convert(cell, _Cell))
                    if not (separator := comma.match(self._json, end)):
                        break
                    start = separator.end()
            if cells == self._cells:
                return spans, opening[1]
        raise ToolError("The notebook's JSON is too unusual to edit. Use bash.")

    def _new_cell(self, kind: str) -> dict[str, Any]:
        cell: dict[str, Any] = {"cell_type": kind, "metadata": {}, "source": []}
        if kind == "code":
            cell |= {"execution_count": None, "outputs": []}
        if (self._notebook.nbformat, self._notebook.nbformat_minor) >= _FIRST_FORMAT_WITH_IDS:
            cell["id"] = os.urandom(4).hex()
        return dict(sorted(cell.items()))


def require_notebook(path: str, data: bytes) -> None:
    """Raise ToolError if `data`, which is to replace a notebook, is not one."""
    if not NotebookSources.parse(data):
        raise ToolError(
            f"{path} would no longer be a notebook's JSON, so nothing was changed. "
            "To change a cell, edit its text as read shows it."
        )


def _format_cell(cell: dict[str, Any], source: bytes, margin: str) -> str:
    """Encode a cell with a new source, laid out like its neighbours, which follow `margin`."""
    text = source.decode()
    is_list = not isinstance(cell.get("source"), str)
    cell["source"] = re.findall(r"[^\n]*\n|[^\n]+", text) if is_list else text
    _, newline, spaces = margin.rpartition("\n")
    # A cell is two levels deep.
    indent = spaces[: len(spaces) // 2] if newline else None
    return json.dumps(cell, indent=indent, ensure_ascii=False).replace("\n", margin)
