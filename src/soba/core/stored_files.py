"""A file that a hub holds, as requests and matching know it: without its bytes."""

from typing import Literal

from msgspec import Struct

FileKind = Literal["text", "pdf", "image", "binary"]


class StoredFile(Struct, frozen=True, omit_defaults=True):
    """A file that a hub holds. To give an upload to a run, only its `id` is needed."""

    id: str = ""
    size: int = 0
    kind: FileKind | None = None
    sha256: str = ""
