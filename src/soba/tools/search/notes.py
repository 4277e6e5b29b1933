"""The notes after a search's results, which say what the results leave out."""

from soba.tools.search.file_list import FileList
from soba.tools.search.query import Query

_MAX_NAMED = 3


class Notes:
    """One search's notes, each at most once."""

    def __init__(self, query: Query) -> None:
        self._query = query
        self.lines: list[str] = []
        self.names_files = False

    def add(self, text: str) -> None:
        """Add a note."""
        if (line := f"[{text}]") not in self.lines:
            self.lines.append(line)

    def add_files(self, label: str, files: FileList, advice: str = "") -> None:
        """Add a note that names the first few of `files`, unless there are none."""
        if not files.count:
            return
        self.names_files = True
        # The shallowest first: they are the likeliest to be the project's own, and the shortest.
        first = sorted(files.sorted(), key=lambda name: name.count("/"))[:_MAX_NAMED]
        text = ", ".join(map(self._query.display, first))
        if more := files.count - len(first):
            text += f" and {more}{'' if files.complete else '+'} more"
        elif not files.complete:
            text += " and maybe more"
        self.add(f"{label}: {text}. {advice}".rstrip())
