"""The files that a run changed and the commands that checked them, from its tools' effects."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from soba.core.messages import ToolEffect
from soba.core.results import ReceiptCheck


class RunReceiptBuilder:
    """Collects a run's tool effects, to report the files changed and the checks run since."""

    def __init__(self) -> None:
        self._effects: list[ToolEffect] = []

    def add(self, effect: ToolEffect) -> None:
        """Record a tool call's effect, if it changed a file or ran a command."""
        if (effect.changed and not effect.by_child) or effect.command is not None:
            self._effects.append(effect)

    def add_unreported(self, effect: ToolEffect) -> None:
        """Record the changes that no call reported, once the run's work is over.

        If they are all to ignored files, they count as those of the first job, such as its
        coverage, so that they do not outdate the jobs' results.
        """
        first = next((number for number, one in enumerate(self._effects) if one.job), None)
        if first is not None and set(effect.changed) <= set(effect.ignored):
            job = self._effects[first]
            changed, ignored = job.changed + effect.changed, job.ignored + effect.ignored
            self._effects[first] = replace(job, changed=changed, ignored=ignored)
        else:
            self.add(effect)

    def complete_jobs(self, outcomes: Mapping[int, ToolEffect]) -> None:
        """Give each job that has ended its exit code. As a check, it dates from its start."""
        for number, effect in enumerate(self._effects):
            if effect.job and effect.background and (outcome := outcomes.get(effect.job)):
                self._effects[number] = replace(
                    effect,
                    background=False,
                    exit_code=outcome.exit_code,
                    exit_code_hidden=outcome.exit_code_hidden,
                )

    def changes_and_checks(
        self, reverted: Collection[str], preexisting: Collection[str] = ()
    ) -> tuple[tuple[str, ...], tuple[ReceiptCheck, ...]]:
        """Return the changed paths, and the checks that ran after the last change, or made it.

        The `reverted` paths ended as they began, so they do not count as changes. A check that
        ran while one of them was altered is left out, if that path is `preexisting`.
        """
        restored = {path for path in reverted if path in preexisting}
        changed: dict[str, None] = {}
        checks: dict[int, ReceiptCheck] = {}
        first_altered: dict[str, int] = {}
        for number, effect in enumerate(self._with_late_changes()):
            lasting = [path for path in effect.changed if path not in reverted]
            changed |= dict.fromkeys(lasting)
            only_ignored = set(lasting) <= set(effect.ignored)
            altered = [first_altered.setdefault(p, number) for p in effect.changed if p in restored]
            if altered:
                since = min(altered)
                checks = {earlier: check for earlier, check in checks.items() if earlier < since}
            check = _as_check(effect, changed_files=bool(altered) or not only_ignored)
            # What a check writes to an ignored file, such as its coverage, outdates no other check.
            if lasting and not (check and only_ignored):
                checks.clear()
            if check:
                checks[number] = check
        return tuple(changed), tuple(checks.values())

    def _with_late_changes(self) -> list[ToolEffect]:
        """The effects, with the changes found after an interrupted command given back to it."""
        match self._effects:
            case [*earlier, ToolEffect(interrupted=True) as last, ToolEffect(command=None) as late]:
                changed, ignored = last.changed + late.changed, last.ignored + late.ignored
                return [*earlier, replace(last, changed=changed, ignored=ignored)]
        return self._effects


def receipt_check(command: str, effect: ToolEffect) -> ReceiptCheck:
    """A command's entry in a receipt. An exit code of 0 that may hide a failure is left out."""
    if effect.exit_code_hidden:
        return ReceiptCheck(command, None, exit_code_hidden=True)
    return ReceiptCheck(command, effect.exit_code)


def _as_check(effect: ToolEffect, *, changed_files: bool) -> ReceiptCheck | None:
    """The check that an effect stands for, or None if it is not one."""
    if effect.command is None or effect.background:
        return None
    if effect.was_cut_short:  # whatever it was, the user must learn that it did not finish
        return ReceiptCheck(effect.command, None)
    from soba.policy.check_commands import is_check, later_command_may_hide_failure

    # A failure gives no false comfort, so it is listed even if it may have been an edit.
    if not is_check(effect.command, changed_files=changed_files and effect.exit_code == 0):
        return None
    if effect.exit_code == 0 and later_command_may_hide_failure(effect.command):
        return ReceiptCheck(effect.command, None, exit_code_hidden=True)
    return receipt_check(effect.command, effect)
