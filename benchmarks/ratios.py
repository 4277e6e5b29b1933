"""The table that a benchmark ends with."""

from typing import NamedTuple


class Row(NamedTuple):
    measure: str
    ours: float
    peer: str
    theirs: float
    target: float
    at_least: bool = False

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    @property
    def met(self) -> bool:
        return self.ratio >= self.target if self.at_least else self.ratio <= self.target


def report(rows: list[Row]) -> int:
    """Print them as Markdown, and return the exit code."""
    print("| Measure | Soba | Peer | Ratio | Target |\n|---|--:|---|--:|---|")
    for row in rows:
        ours, theirs = (f"{n:,.{0 if n >= 100 else 1}f}" for n in (row.ours, row.theirs))
        target = f"at {'least' if row.at_least else 'most'} {row.target:g}"
        if not row.met:
            target += ", missed"
        print(f"| {row.measure} | {ours} | {row.peer}: {theirs} | {row.ratio:.2f} | {target} |")
    return 0 if all(row.met for row in rows) else 1
