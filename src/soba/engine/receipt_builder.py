"""The files that a run changed and the commands that checked them, from its tools' effects."""

from collections.abc import Collection

from soba.core.messages import ToolEffect
from soba.core.results import ReceiptCheck


class RunReceiptBuilder:
    """Collects a run's tool effects, to report the files changed and the commands run since."""

    def __init__(self) -> None:
        self._effects: list[ToolEffect] = []

    def add(self, effect: ToolEffect) -> None:
        """Record a tool call's effect, if it changed a file or ran a command."""
        if effect.changed or effect.command is not None:
            self._effects.append(effect)

    def changes_and_checks(
        self, reverted: Collection[str]
    ) -> tuple[tuple[str, ...], tuple[ReceiptCheck, ...]]:
        """Return the changed paths, and the commands that ran after the last change.

        The `reverted` paths ended as they began, so they do not count as changes.
        """
        changed: dict[str, None] = {}
        checks: list[ReceiptCheck] = []
        for effect in self._effects:
            if lasting := [path for path in effect.changed if path not in reverted]:
                changed |= dict.fromkeys(lasting)
                checks.clear()
            elif effect.command is not None:
                checks.append(ReceiptCheck(effect.command, effect.exit_code))
        return tuple(changed), tuple(checks)
