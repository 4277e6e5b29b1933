"""The `soba-worker grants set` commands that mend a runtime which a grant withholds.

Each states only what it changes, so it is still right after another has been run. They are sent
to the hub, so none names the grant's folder.
"""

import hashlib
import math
import shlex

from soba.worker.grants import Grant

SUGGESTED_BUDGET = 5
"""The dollars a month that advice offers, on top of what is spent."""


def set_command(grant: Grant, *flags: str) -> str:
    """The command that changes this grant with `flags`."""
    # The hub chose the id, which must not pass for a flag.
    words = [*flags, "--", grant.id] if grant.id.startswith("-") else [grant.id, *flags]
    return shlex.join(["soba-worker", "grants", "set", *words])


def add_runtime(grant: Grant, runtime_id: str, *, is_metered: bool) -> str:
    """The command that grants one more runtime, with a budget if it needs one and there is none."""
    needs_budget = is_metered and not grant.monthly_budget
    budget = ("--monthly-budget", str(SUGGESTED_BUDGET)) if needs_budget else ()
    return set_command(grant, "--add", "--runtime", runtime_id, *budget)


def raise_budget(grant: Grant, budget_left: float) -> str:
    """The command that leaves some of this month's budget, even after an overrun."""
    spent = math.ceil(grant.monthly_budget - budget_left)
    return set_command(grant, "--monthly-budget", str(spent + SUGGESTED_BUDGET))


def replace_folder(grant: Grant) -> str:
    """The command that gives the app a new, empty folder."""
    # The hub chose the id, which must not be the name of a folder that holds other files.
    digest = hashlib.sha256(grant.id.encode()).hexdigest()[:8]
    return set_command(grant, "--dir", f"~/soba-apps/{grant.id}-{digest}")
