"""One numbered page of a list."""

from typing import Annotated, Generic, TypeVar

from msgspec import Meta, Struct

T = TypeVar("T")

PAGE_SIZE = 20
PageNumber = Annotated[int, Meta(ge=1, lt=2**31)]


class Paged(Struct, Generic[T], frozen=True):
    """The items on one page of a list of `total`. `offset` of them come before it."""

    items: list[T]
    total: int
    offset: int

    @property
    def number(self) -> int:
        """The page's number, from 1."""
        return self.offset // PAGE_SIZE + 1

    @property
    def has_more(self) -> bool:
        """Whether any item comes after this page."""
        return self.offset + len(self.items) < self.total


def offset_of(number: int, total: int) -> int:
    """Return where a page starts. Past the end of a list that has shrunk, it is the last page."""
    return max(0, min(number - 1, (total - 1) // PAGE_SIZE)) * PAGE_SIZE


def page_of(items: list[T], number: int) -> Paged[T]:
    """Cut one page out of a whole list."""
    offset = offset_of(number, len(items))
    return Paged(items[offset : offset + PAGE_SIZE], len(items), offset)
