"""What a run changed and what it checked afterwards, from what its tools did."""

from collections.abc import Collection

from soba.core.messages import ToolEffect
from soba.core.results import Check


class RunSummary:
    def __init__(self) -> None:
        self._steps: list[ToolEffect] = []

    def add(self, effect: ToolEffect) -> None:
        if effect.changed or effect.command is not None:
            self._steps.append(effect)

    def settle(self, reverted: Collection[str]) -> tuple[tuple[str, ...], tuple[Check, ...]]:
        """The changes and the checks. A file that ends as it began is no change."""
        changed: dict[str, None] = {}
        checks: list[Check] = []
        for step in self._steps:
            if lasting := [path for path in step.changed if path not in reverted]:
                changed |= dict.fromkeys(lasting)
                checks.clear()
            elif step.command is not None:
                checks.append(Check(step.command, step.exit_code))
        return tuple(changed), tuple(checks)
