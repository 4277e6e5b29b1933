"""A set of file names in bounded memory."""

from collections.abc import Iterable


class FileList:
    """The first names, in the order of their paths, of any number that are added."""

    def __init__(self, keep: int = 1000) -> None:
        self._keep = keep
        self._names: set[str] = set()
        self.complete = True
        """False if there are files that were never added, or were dropped for room."""

    @classmethod
    def of(cls, names: Iterable[str]) -> "FileList":
        """A list that starts with `names`."""
        files = cls()
        for name in names:
            files.add(name)
        return files

    @property
    def count(self) -> int:
        """The number of names held."""
        return len(self._names)

    def add(self, name: str) -> None:
        """Add a name. One that is added twice counts once."""
        self._names.add(name)
        if len(self._names) > 2 * self._keep:
            self._names = set(self.sorted()[: self._keep])
            self.complete = False

    def sorted(self) -> list[str]:
        """The names, with a folder's files kept together."""
        return sorted(self._names, key=lambda name: name.replace("/", "\0"))
