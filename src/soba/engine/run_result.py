"""Putting together the result of a run."""

from collections.abc import Sequence

from soba.core.results import ReceiptCheck, Result, RuntimeReceipt
from soba.engine.run import Run, RunOutcome
from soba.engine.run_environment import RunEnvironment


def changes_and_checks(
    environment: RunEnvironment, run: Run
) -> tuple[tuple[str, ...], tuple[ReceiptCheck, ...]]:
    """The files that the run has changed so far, and the commands that have checked them."""
    run.receipt.complete_jobs(environment.job_outcomes())
    if not (tracker := environment.tracker):
        return run.receipt.changes_and_checks(())
    return run.receipt.changes_and_checks(tracker.reverted_paths(), tracker.preexisting_paths)


def _changed_tests(environment: RunEnvironment, changed: Sequence[str]) -> tuple[str, ...]:
    """The test files among `changed` that existed before the run."""
    tracker = environment.tracker
    if not (changed and tracker and tracker.preexisting_paths):
        return ()
    from soba.engine.testfiles import is_test_file

    return tuple(p for p in changed if p in tracker.preexisting_paths and is_test_file(p))


def runtime_receipt(environment: RunEnvironment, run: Run, outcome: RunOutcome) -> RuntimeReceipt:
    """The part of the run's current runtime, which has ended with `outcome`."""
    runtime_id, model = _served_by(environment, run)
    totals = run.runtime_totals
    return RuntimeReceipt(
        runtime=runtime_id,
        model=model,
        cost_class=environment.runtime.cost_class,
        status=outcome.status,
        error_code=outcome.error.code if outcome.error else "",
        usage=totals.usage,
        cost=totals.cost,
        cost_estimated=totals.estimated,
        agent=run.agent,
    )


def _served_by(environment: RunEnvironment, run: Run) -> tuple[str, str]:
    runtime_id, model = environment.served_by
    return runtime_id, run.agent_models.get(runtime_id, model) if model == "auto" else model


def build_result(environment: RunEnvironment, run: Run, outcome: RunOutcome) -> Result:
    """The result of a run that has ended with `outcome`."""
    changed, checks = changes_and_checks(environment, run)
    runtime_id, model = _served_by(environment, run)
    others = run.other_runtimes
    return Result(
        status=outcome.status,
        text=run.text,
        error=outcome.error,
        usage=run.totals.usage,
        cost=run.totals.cost,
        cost_estimated=run.totals.estimated,
        run_id=run.id,
        session_id=environment.session_id,
        runtime=runtime_id,
        model=model,
        changed=changed,
        checks=checks,
        changed_tests=_changed_tests(environment, changed),
        runtimes=(*others, runtime_receipt(environment, run, outcome)) if others else (),
    )
