"""`--accept`, `--runtimes` and `--handoff`: choosing a run's runtime by matching."""

import argparse
from collections.abc import Sequence
from typing import Any, get_args

from soba.config.loader import Config
from soba.config.validation import did_you_mean
from soba.core.errors import ConfigError
from soba.core.formatting import one_line
from soba.core.models import CostClass
from soba.routing.requests import parse_requirements
from soba.runtimes.detection import runtime_ids


def matching_options(config: Config, parsed: argparse.Namespace) -> dict[str, Any]:
    """The fields of `SessionOptions` that the three flags set. Raises ConfigError."""
    _require_known("--accept", "cost class", parsed.accept, get_args(CostClass))
    _require_known("--runtimes", "runtime", parsed.runtimes, runtime_ids(config))
    requirements = parse_requirements(
        accept=parsed.accept, runtimes=parsed.runtimes, max_cost=config.settings.max_cost
    )
    should_match = parsed.accept is not None or parsed.runtimes is not None
    # A model that a flag names is never swapped for another before it has had its turn.
    names = ("model", "runtime", "provider", "baseUrl")
    return {
        "requirements": requirements if should_match else None,
        "starts_as_configured": any(config.sources.get(name) == "flag" for name in names),
        "fallback": requirements,
        "handoff": parsed.handoff,
    }


def _require_known(flag: str, noun: str, given: list[str] | None, known: Sequence[str]) -> None:
    if given == []:
        raise ConfigError(f"{flag} is empty. Name at least one {noun}.")
    for name in given or ():
        if name not in known:
            hint = did_you_mean(name, known) or f" There are: {', '.join(known)}."
            raise ConfigError(f"{flag}: there is no {noun} `{one_line(name, 80)}`.{hint}")
