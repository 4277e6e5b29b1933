"""Enforcing a grant: which runtimes an app is offered, and how its runs are configured."""

import hashlib
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from msgspec.structs import fields, replace

from soba.config.credentials import known_secrets
from soba.config.endpoint import ProviderEndpoint, configured_provider_id, find_endpoint
from soba.config.layers import SettingSource
from soba.config.loader import Config, load
from soba.config.providers import all_providers
from soba.config.runtime_registry import runtime_entries
from soba.config.settings import Settings
from soba.config.worktree_records import find_worktree
from soba.core.errors import ConfigError, StorageError
from soba.core.models import CostClass
from soba.core.offers import (
    CHECK_FEATURE,
    FORMAT_FEATURES,
    METERED,
    RUN_FEATURES,
    WRITE_FEATURE,
    MachineOffers,
    Need,
    OfferedEmbeddingModel,
    OfferedModel,
    RuntimeChoice,
    RuntimeOffer,
    RuntimeRequirements,
    UnavailableRuntime,
)
from soba.policy.modes import mode_for_grant
from soba.routing.match import match
from soba.routing.preset_selection import unnamed_ids
from soba.runtimes.detection import detect, runtime_ids
from soba.worker import grant_advice
from soba.worker.grants import Grant, worker_folder
from soba.worker.workspace_restrictions import entries_for, restrict, session_folders

INHERITED_SETTINGS = frozenset(
    {
        # Providers and model options.
        "model",
        "provider",
        "registry",
        "runtime",
        "acp_agents",
        "default_models",
        "base_url",
        "api_key",
        "max_output_tokens",
        "max_completion_tokens",
        "context_window",
        "temperature",
        "reasoning",
        # Limits.
        "max_turns",
        "max_stalled_iterations",
        "max_run_minutes",
        "max_cost",
        "idle_timeout_seconds",
        "bash_max_timeout_seconds",
        "limits",
        "check_attempts",
        "compaction",
        "compact_threshold_tokens",
        # Restrictions.
        "permissions",
        "deny_commands",
        "deny_paths",
        # This governs only the owner's own records.
        "logging",
    }
)
"""The owner's settings that apply to a run from a hub. Every other setting has its default."""

_CAPABILITIES_BY_ACCESS: dict[str, tuple[Need, ...]] = {
    "none": (),
    "read": ("files", "shell"),
    "write": ("files", "shell"),
}


def load_owner_config() -> Config:
    """Load the owner's configuration, from the home folder so that no workspace affects it."""
    return load("~", apply_workspaces=False)


def workspace_for(grant: Grant, user: str) -> Path:
    """Return the folder that `user`'s runs work in. Raises StorageError if the grant's is gone.

    A shared, writable grant gives each user a subfolder, so that none reads what another wrote.
    """
    if not (folder := Path(grant.folder)).is_dir():
        raise StorageError("The folder of this app's grant is gone.")
    if grant.shared and grant.access == "write":
        # Only a lower-case name is used as it is, because some file systems ignore case.
        plain = re.fullmatch(r"[a-z0-9_][a-z0-9_-]{0,63}", user)
        folder /= user if plain else f"user.{hashlib.sha256(user.encode()).hexdigest()[:24]}"
        folder.mkdir(0o700, exist_ok=True)
    return folder


def config_for(grant: Grant, user: str, max_cost: float = 0) -> Config:
    """Build the configuration of a run from a hub, out of the owner's `INHERITED_SETTINGS`.

    The grant caps the permission mode, and `max_cost`, unless it is 0, caps the owner's `maxCost`.
    """
    config = load_owner_config()
    settings, sources = _inherit_settings(config)
    worktree = find_worktree(config.home, granted := Path(grant.folder))
    origins = worktree.origins(granted) if worktree else ()
    entries = entries_for(config.settings, [*origins, granted, workspace_for(grant, user)])
    restricted = restrict(settings, entries)
    capped = replace(
        restricted,
        permissions=mode_for_grant(restricted.permissions, can_write=grant.access == "write"),
        max_cost=min(filter(None, [max_cost, restricted.max_cost]), default=0),
        session_dir=str(worker_folder(config.home) / grant.id / "sessions"),
    )
    for field in fields(Settings):
        if getattr(capped, field.name) != getattr(settings, field.name):
            sources[field.encode_name] = "flag"  # as for any override that a program passes
    return replace(
        config,
        workspace=workspace_for(grant, user),
        settings=capped,
        sources=sources,
        # `session_dir` no longer names the owner's session folder, which may be in the granted one.
        hidden_paths=(config.session_folder, *session_folders(entries, Path(grant.folder))),
        # A key stays masked even if its setting is not inherited, such as an MCP server's token.
        given_keys=tuple(known_secrets(config)),
        warnings=(),
    )


def _inherit_settings(config: Config) -> tuple[Settings, dict[str, SettingSource]]:
    """Return the owner's `INHERITED_SETTINGS` with defaults for the rest, and their sources."""
    inherited = [field for field in fields(Settings) if field.name in INHERITED_SETTINGS]
    settings = Settings(**{field.name: getattr(config.settings, field.name) for field in inherited})
    keys = {field.encode_name for field in inherited}
    sources = {key: layer for key, layer in config.sources.items() if key.partition(".")[0] in keys}
    return settings, sources


def allowed_cost_classes(
    grant: Grant, runtime_id: str, budget_left: float
) -> tuple[CostClass, ...]:
    """The cost classes that the grant allows a runtime, with `budget_left` dollars this month."""
    allowed: list[CostClass] = ["local"]
    if runtime_id in grant.runtimes and not grant.shared:
        allowed.append("subscription")
    if runtime_id in grant.runtimes and budget_left > 0:
        allowed.append("own-key")
    return tuple(allowed)


def granted_runtimes(grant: Grant, config: Config | None = None) -> list[str]:
    """The ids of the runtimes that the grant covers, in the order in which they are offered."""
    config = config or load_owner_config()
    wanted = _wanted_runtimes(grant, _named_endpoints(config))
    return [name for name in runtime_ids(config) if name in wanted]


def takes_files_away(before: Grant, after: Grant) -> bool:
    """Whether a run that began under `before` has files that `after` would not give it."""
    if before.access == "none":
        return False
    # With write access, a shared grant narrows each user to a subfolder.
    is_narrowed = after.shared and (before.access, after.access) == ("read", "write")
    return has_more_access(before, after) or is_narrowed or after.folder != before.folder


def has_more_access(grant: Grant, other: Grant) -> bool:
    """Whether `grant` allows more in its folder than `other` does."""
    levels = list(_CAPABILITIES_BY_ACCESS)
    return levels.index(grant.access) > levels.index(other.access)


def _named_endpoints(config: Config) -> list[ProviderEndpoint]:
    providers = filter(
        None, [configured_provider_id(config), *all_providers(config.settings.registry)]
    )
    # A preset that the owner has never named is neither one of "all local models" nor reported.
    unnamed = unnamed_ids(config)
    return [find_endpoint(config, n) for n in dict.fromkeys(providers) if n not in unnamed]


def _wanted_runtimes(grant: Grant, endpoints: list[ProviderEndpoint]) -> Sequence[str]:
    local = [one.provider.id for one in endpoints if one.cost_class == "local"]
    return [*grant.runtimes, *local] if grant.all_local else grant.runtimes


async def detect_offers(
    grant: Grant, has_shell: bool, only: Collection[str] | None = None, config: Config | None = None
) -> MachineOffers:
    """Detect the runtimes that the grant covers, or `only` those of them.

    The runtimes that it does not cover are withheld, and never contacted.
    """
    config = config or load_owner_config()
    wanted = [name for name in granted_runtimes(grant, config) if only is None or name in only]
    return apply_grant(config, grant, has_shell, await detect(config, wanted))


def apply_grant(
    config: Config, grant: Grant, has_shell: bool, found: MachineOffers
) -> MachineOffers:
    """Narrow what was `found` on this machine to what the grant covers, apart from its cost."""
    endpoints = _named_endpoints(config)
    wanted = _wanted_runtimes(grant, endpoints)
    agents = runtime_entries(config.settings)
    present: dict[str, CostClass | None] = dict.fromkeys(agents)
    present |= {one.provider.id: one.cost_class for one in endpoints if not one.lacks_key}
    withheld = [one for one in found.withheld if one.id in wanted]
    withheld += [
        _not_granted(grant, name, cost) for name, cost in present.items() if name not in wanted
    ]
    offers = []
    for offer in (one for one in found.offers if one.id in wanted):
        if grant.shared and offer.cost_class == "subscription":
            withheld.append(_cannot_serve(offer.id, offer.cost_class))
            continue
        if not Path(grant.folder).is_dir():
            fix = grant_advice.replace_folder(grant)
            withheld.append(UnavailableRuntime(offer.id, "Its folder is gone.", fix))
            continue
        if offer.family == "agent" and grant.access == "none":
            fix = grant_advice.set_command(grant, "--access", "read")
            withheld.append(UnavailableRuntime(offer.id, "It needs a folder.", fix))
            continue
        entry = agents.get(offer.id)
        if entry and not entry.can_limit_cost and offer.cost_class in METERED:
            reason = "It is metered, and Soba cannot hold it to a budget."
            fix = "if it does not charge by use, set its `costClass` in `acpAgents`"
            withheld.append(UnavailableRuntime(offer.id, reason, fix))
            continue
        # A routed run's commands must stay in a sandbox: the runtime's own, or else Soba's.
        shell = entry.sandboxes_commands if entry else has_shell
        capabilities = tuple(
            need for need in _CAPABILITIES_BY_ACCESS[grant.access] if shell or need != "shell"
        )
        # A check runs in Soba's sandbox under every runtime.
        features = (CHECK_FEATURE,) if has_shell and "shell" in capabilities else ()
        writes = (WRITE_FEATURE,) if grant.access == "write" else ()
        formats = FORMAT_FEATURES.values() if offer.family == "model" else ()
        honoured = (one for one in RUN_FEATURES if not (entry and one in entry.missing_features))
        all_features = (*features, *writes, *honoured, *formats)
        offers.append(replace(offer, capabilities=capabilities, features=all_features))
    return MachineOffers(tuple(offers), tuple(withheld))


def _not_granted(grant: Grant, name: str, cost_class: CostClass | None) -> UnavailableRuntime:
    """`cost_class` is None for an agent: only running it would tell who pays."""
    reason = "It is not granted to this app."
    if grant.shared and cost_class in (None, "subscription"):
        return UnavailableRuntime(name, f"{reason} A shared machine serves no subscription.", "")
    if cost_class == "hosted":
        return _cannot_serve(name, cost_class)
    fix = grant_advice.add_runtime(grant, name, is_metered=cost_class in METERED)
    return UnavailableRuntime(name, reason, fix)


def _cannot_serve(name: str, cost_class: CostClass) -> UnavailableRuntime:
    """No change to the grant would help, so there is no fix."""
    reason = f"A `{cost_class}` runtime cannot serve on this grant."
    if cost_class == "subscription":
        reason += " It serves only a machine that is paired as one user's own."
    return UnavailableRuntime(name, reason, "")


def filter_by_cost(available: MachineOffers, grant: Grant, budget_left: float) -> MachineOffers:
    """Withhold the offers that would be paid for in a way that the grant does not allow."""
    offers, withheld = [], list(available.withheld)
    for offer in available.offers:
        allowed = allowed_cost_classes(grant, offer.id, budget_left)
        kept = _with_allowed_models(offer, allowed)
        if offer.cost_class in allowed and (kept.models or kept.embedding_models or kept == offer):
            offers.append(kept)
        else:
            withheld.append(_withheld_for_cost(offer, grant, budget_left))
    return MachineOffers(tuple(offers), tuple(withheld))


def _withheld_for_cost(offer: RuntimeOffer, grant: Grant, budget_left: float) -> UnavailableRuntime:
    if offer.cost_class not in ("local", "own-key"):
        return _cannot_serve(offer.id, offer.cost_class)
    priced = _with_allowed_models(offer, ("local", "own-key"))
    if not (priced.models or priced.embedding_models or priced == offer):
        reason = "Its models are metered, with no known price."
        return UnavailableRuntime(offer.id, reason, "give them `pricing`, and a budget")
    if offer.id not in grant.runtimes:
        fix = grant_advice.add_runtime(grant, offer.id, is_metered=True)
        return UnavailableRuntime(offer.id, "Its models are metered, and it is not named.", fix)
    reason = (
        "This month's budget is spent."
        if grant.monthly_budget
        else "It is metered, and the grant has no budget."
    )
    return UnavailableRuntime(offer.id, reason, grant_advice.raise_budget(grant, budget_left))


def _with_allowed_models(offer: RuntimeOffer, allowed: tuple[CostClass, ...]) -> RuntimeOffer:
    """Return the offer with only its models of an allowed cost class.

    A metered model also needs a known price, without which no budget can be enforced.
    """
    if offer.family == "agent":
        return offer

    def is_allowed(model: OfferedModel | OfferedEmbeddingModel) -> bool:
        cost_class = model.cost_class or offer.cost_class
        return cost_class in allowed and bool(model.pricing or cost_class not in METERED)

    return replace(
        offer,
        models=tuple(filter(is_allowed, offer.models)),
        embedding_models=tuple(filter(is_allowed, offer.embedding_models)),
    )


def confirm_choice(
    choice: RuntimeChoice, requirements: RuntimeRequirements, available: MachineOffers
) -> RuntimeChoice:
    """Match the hub's choice again, against what this machine really offers.

    Raises ConfigError if it does not match.
    """
    narrowed = replace(
        requirements, runtimes=(choice.runtime,), model=requirements.model or choice.model
    )
    route = match({"": available}, narrowed)
    if not route.choices:
        reason = next(one.reason for one in route.passed_over if one.runtime == choice.runtime)
        raise ConfigError(f"This machine does not serve that with {choice.runtime}. {reason}")
    return route.choices[0]
