"""A grant as it applies: what is offered under it, and how a run under it is set up."""

import hashlib
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from soba.config.endpoint import configured_provider_id, find_endpoint
from soba.config.loader import Config, load
from soba.config.providers import AGENTS, all_providers
from soba.config.settings import Mode
from soba.core.errors import ConfigError, StorageError
from soba.core.models import CostClass
from soba.core.offers import (
    METERED,
    MachineOffers,
    Need,
    Offer,
    RuntimeChoice,
    RuntimeRequirements,
    UnavailableRuntime,
)
from soba.routing.match import match
from soba.runtimes.detection import detect
from soba.worker.grants import Grant, folder_of

_CAPABILITIES: dict[str, tuple[Need, ...]] = {
    "none": (),
    "read": ("files", "shell"),
    "write": ("files", "shell"),
}


def owners_config() -> Config:
    """From the home folder, so that no workspace has a say."""
    return load("~")


def folder_for(grant: Grant, user: str) -> Path:
    """On a shared machine, no user may read what another has written."""
    if not (folder := Path(grant.folder)).is_dir():
        raise StorageError("The folder of this app's grant is gone.")
    if grant.shared and grant.access == "write":
        # In one case only, as some disks cannot tell Ann from ann.
        plain = re.fullmatch(r"[a-z0-9_][a-z0-9_-]{0,63}", user)
        folder /= user if plain else f"user.{hashlib.sha256(user.encode()).hexdigest()[:24]}"
        folder.mkdir(0o700, exist_ok=True)
    return folder


def config_for(grant: Grant, user: str, max_cost: float = 0) -> Config:
    """The owner's providers and limits, with nothing else of theirs."""
    config = owners_config()
    settings = config.settings
    mode: Mode = "auto" if settings.permissions == "full" else settings.permissions
    return replace(
        config,
        workspace=folder_for(grant, user),
        settings=replace(
            settings,
            permissions=mode if grant.access == "write" else "read-only",
            max_cost=min(filter(None, [max_cost, settings.max_cost]), default=0),
            mcp_servers={},
            extra_instructions=(),
            command_env=(),
            allow_commands=(),
            session_dir=str(folder_of(config.home) / grant.id / "sessions"),
        ),
        # Wherever the owner keeps their own sessions stays closed too.
        files=(*config.files, config.session_folder),
        warnings=(),
    )


def classes(grant: Grant, budget_left: float) -> tuple[CostClass, ...]:
    """The cost classes that the grant allows now."""
    allowed: list[CostClass] = ["local"]
    if grant.runtimes and not grant.shared:
        allowed.append("subscription")
    if grant.runtimes and budget_left > 0:
        allowed.append("own-key")
    return tuple(allowed)


async def survey(grant: Grant, has_shell: bool) -> MachineOffers:
    """What the machine has, with all that the grant leaves out withheld and never contacted."""
    config = owners_config()
    providers = filter(
        None, [configured_provider_id(config), *all_providers(config.settings.registry)]
    )
    endpoints = [find_endpoint(config, name) for name in dict.fromkeys(providers)]
    wanted = grant.runtimes or [one.provider.id for one in endpoints if one.cost_class == "local"]
    found = await detect(config, wanted)
    present = [*AGENTS, *(one.provider.id for one in endpoints if not one.lacks_key)]
    metered = {one.provider.id for one in endpoints if one.cost_class in METERED}
    withheld = []
    for name in present:
        if name not in wanted:
            budget = "USD" if name in metered and not grant.monthly_budget else ""
            fix = _pair_again(grant, runtimes=[*wanted, name], budget=budget)
            withheld.append(UnavailableRuntime(name, "It is not granted to this app.", fix))
    offers = []
    for offer in found.offers:
        if not Path(grant.folder).is_dir():
            fix = f"{_pair_again(grant)} --dir DIR"
            withheld.append(UnavailableRuntime(offer.id, "Its folder is gone.", fix))
            continue
        if offer.family == "agent" and grant.access == "none":
            fix = _pair_again(replace(grant, access="read"))
            withheld.append(UnavailableRuntime(offer.id, "It needs a folder.", fix))
            continue
        # Claude Code's shell has no sandbox, and a routed run can never leave one.
        shell = has_shell if offer.family == "model" else offer.id != "claude-code"
        can = tuple(need for need in _CAPABILITIES[grant.access] if shell or need != "shell")
        offers.append(replace(offer, capabilities=can))
    return MachineOffers(tuple(offers), (*found.withheld, *withheld))


def offered(report: MachineOffers, grant: Grant, budget_left: float) -> MachineOffers:
    """`report`, less what would be paid for in a way that the grant does not allow."""
    allowed = classes(grant, budget_left)
    offers, withheld = [], list(report.withheld)
    for offer in report.offers:
        if offer.cost_class in allowed:
            if (kept := _affordable(offer, allowed)).models or not offer.models:
                offers.append(kept)
            else:
                reason = "Its models are metered, with no known price or no budget."
                withheld.append(
                    UnavailableRuntime(offer.id, reason, "give them `pricing`, and a budget")
                )
        elif offer.cost_class == "own-key":
            reason = (
                "This month's budget is spent."
                if grant.monthly_budget
                else "It is metered, and the grant has no budget."
            )
            withheld.append(UnavailableRuntime(offer.id, reason, _pair_again(grant, budget="USD")))
        else:
            reason = f"A `{offer.cost_class}` runtime cannot serve on this grant."
            withheld.append(
                UnavailableRuntime(offer.id, reason, "pair this machine as one user's own")
            )
    return MachineOffers(tuple(offers), tuple(withheld))


def _affordable(offer: Offer, allowed: tuple[CostClass, ...]) -> Offer:
    """A budget can be kept only on a model whose price is known."""
    if offer.family == "agent":
        return offer
    models = [m for m in offer.models if (m.cost_class or offer.cost_class) in allowed]
    priced = (m for m in models if m.pricing or (m.cost_class or offer.cost_class) not in METERED)
    return replace(offer, models=tuple(priced))


def confirm(
    choice: RuntimeChoice, wish: RuntimeRequirements, report: MachineOffers
) -> RuntimeChoice:
    """The hub's choice, matched again here against what is really on offer. Raises ConfigError."""
    again = replace(wish, runtimes=(choice.runtime,), model=wish.model or choice.model)
    route = match({"": report}, again)
    if not route.choices:
        reason = next(one.reason for one in route.passed_over if one.runtime == choice.runtime)
        raise ConfigError(f"This machine does not serve that with {choice.runtime}. {reason}")
    return route.choices[0]


def _pair_again(grant: Grant, runtimes: Sequence[str] = (), budget: str = "") -> str:
    """Pairing replaces a grant, so this restates all of it but the folder, which no hub is told."""
    words = ["soba-worker", "pair", "HUB_URL", "CODE", "--access", grant.access]
    for name in runtimes or grant.runtimes:
        words += ["--runtime", name]
    if budget or grant.monthly_budget:
        words += ["--monthly-budget", budget or f"{grant.monthly_budget:.12g}"]
    return shlex.join(words)
