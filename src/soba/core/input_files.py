"""The files that an app gives a run: their names, kinds and limits."""

import codecs
import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct

from soba.core.accounting import estimate_tokens
from soba.core.errors import ConfigError, SobaError
from soba.core.images import MAX_IMAGE_BYTES, media_type
from soba.core.stored_files import FileKind, StoredFile
from soba.core.text import strip_control_characters

MAX_FILES = 100
MAX_FILE_BYTES = 200 << 20
MAX_TOTAL_BYTES = 500 << 20
MAX_IMAGES = 20
"""The most images in one request to a hub, and the most image files that are attached."""
HEAD_BYTES = 8192
"""How much of a file `file_kind` needs."""
CHUNK_BYTES = 1 << 20

INPUT_CALL_PREFIX = "soba_input_"
"""The start of the id of a `write` call that delivers a file. Such a call is not the model's."""

_MAX_NAME_BYTES = 1000
_MAX_PART_BYTES = 230  # a file system allows 255, and a name that is taken gets a suffix


class InputFilesError(SobaError):
    """A run's files could not be given to it."""

    code = "input_files"


class InputFile(Struct, frozen=True):
    """A file's name in the run's folder, and its bytes or where to read them."""

    name: str
    content: bytes | Path

    @property
    def size(self) -> int:
        """Its length in bytes. May raise OSError."""
        content = self.content
        return len(content) if isinstance(content, bytes) else content.stat().st_size

    def open(self) -> BinaryIO:
        """Open it for reading. May raise OSError."""
        content = self.content
        return io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")


def file_kind(head: bytes) -> FileKind:
    """Tell a file's kind from its first bytes. Its name is no guide."""
    if head.startswith(b"%PDF-"):
        return "pdf"
    if media_type(head):
        return "image"
    is_wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return "text" if is_wide or b"\0" not in head[:HEAD_BYTES] else "binary"


def summarize(content: bytes | StoredFile) -> StoredFile:
    """The size and the kind of one of a request's files."""
    if isinstance(content, StoredFile):
        return content
    return StoredFile(size=len(content), kind=file_kind(content))


def check_names(names: Iterable[object]) -> None:
    """Raise ConfigError unless the names are plain relative paths that can exist side by side."""
    from unicodedata import normalize

    seen: dict[str, str] = {}
    for name in names:
        if len(seen) == MAX_FILES:
            raise ConfigError(f"A run may have {MAX_FILES} files at most.")
        if not isinstance(name, str):
            raise ConfigError(f"A file's name must be a string, not {type(name).__name__}.")
        if problem := _name_problem(name):
            raise ConfigError(f"The file name {name[:100]!r} {problem}.")
        # Some file systems ignore case and Unicode normalisation.
        folded = normalize("NFD", normalize("NFD", name).casefold()) + "/"
        for other, other_name in seen.items():
            if folded.startswith(other) or other.startswith(folded):
                raise ConfigError(f"The files {other_name!r} and {name!r} cannot both exist.")
        seen[folded] = name


def _name_problem(name: str) -> str | None:
    if strip_control_characters(name) != name or any(c in name for c in "\n\t\u2028\u2029"):
        return "has a control character"
    try:
        parts = name.encode().split(b"/")
    except UnicodeEncodeError:
        return "is not valid Unicode"
    if "\\" in name:
        return "has a backslash. Separate folders with /"
    # Tools expand a leading ~ or $TMPDIR.
    is_expanded = name.startswith("~") or parts[0] in (b"$TMPDIR", b"${TMPDIR}")
    if is_expanded or {b"", b".", b".."} & set(parts):
        return "must be a path inside the run's folder, such as in/invoice.pdf"
    if len(name.encode()) > _MAX_NAME_BYTES or max(map(len, parts)) > _MAX_PART_BYTES:
        return f"is over {_MAX_NAME_BYTES:,} bytes, or has a part of over {_MAX_PART_BYTES}"
    return None


def check_sizes(sizes: Mapping[str, int]) -> None:
    """Raise ConfigError if a file is too large, or all of them are. The keys are their names."""
    for name, size in sizes.items():
        if not 0 <= size <= MAX_FILE_BYTES:
            limit = MAX_FILE_BYTES >> 20
            raise ConfigError(f"{name} has {size:,} bytes, and a file may have {limit} MiB.")
    if sum(sizes.values()) > MAX_TOTAL_BYTES:
        raise ConfigError(f"A run's files may have {MAX_TOTAL_BYTES >> 20} MiB in all.")


def check_image_count(count: int) -> None:
    """Raise ConfigError if a request to a hub has too many images."""
    if count > MAX_IMAGES:
        raise ConfigError(f"A run through a hub may have {MAX_IMAGES} images at most.")


def why_not_attachable(
    files: Mapping[str, StoredFile], window: int | None, *, may_see_images: bool
) -> str | None:
    """Why these files cannot go into the prompt of a model with this window, if that is known."""
    for name, file in files.items():
        if file.kind == "binary":
            return f"{name} is not text, a PDF or an image."
        if file.kind == "image" and not may_see_images:
            return f"{name} is an image, and the model has no vision."
        if file.kind == "image" and file.size > MAX_IMAGE_BYTES:
            return f"{name} is over {MAX_IMAGE_BYTES // 10**6} MB, the limit for an image."
    if sum(file.kind == "image" for file in files.values()) > MAX_IMAGES:
        return f"There are over {MAX_IMAGES} images."
    text_bytes = sum(file.size for file in files.values() if file.kind == "text")
    return why_too_long(text_bytes, window) if window else None


def why_too_long(text_bytes: int, window: int) -> str | None:
    """Why this much attached text does not fit in half of a window, if it does not."""
    if (tokens := estimate_tokens(text_bytes)) <= window // 2:
        return None
    return (
        f"The text is about {tokens:,} tokens, and may fill only half of "
        f"the model's window of {window:,}."
    )
