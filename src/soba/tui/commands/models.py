"""`/model` and `/reasoning`. Neither changes the saved settings."""

import asyncio

from soba.config.endpoint import find_endpoint
from soba.config.loader import Config
from soba.config.presets import Preset
from soba.config.provider_traits import may_be_gateway, traits_for
from soba.config.providers import OLLAMA, all_providers
from soba.config.runtime_registry import runtime_entries
from soba.config.setting_names import expand_reasoning
from soba.config.settings import Settings
from soba.config.validation import convert_or_raise
from soba.core.models import DefaultReasoning
from soba.core.offers import OfferedModel, RuntimeOffer, UnavailableRuntime
from soba.models.reasoning import control_names
from soba.runtimes.detection import probe
from soba.runtimes.model_inventory import (
    ProviderModelList,
    is_absent_server,
    list_provider_models,
    ready_endpoints,
)
from soba.tui.commands.base import SlashCommand
from soba.tui.dialogs import PickerDialog, PickerItem
from soba.tui.language import N_, _
from soba.tui.session_controller import SessionController

_cached_models: dict[str, list[PickerItem]] = {}
"""Each provider's models as last seen, which the picker shows while it asks again."""


async def _model(controller: SessionController, name: str) -> None:
    session = controller.session
    chosen = _runtime_and_model(controller.ui.config, session.runtime_id, name)
    if name or (chosen := await _pick_model(controller)):
        await switch_when_idle(controller, *chosen)


def _runtime_and_model(config: Config, current: str, name: str) -> tuple[str, str]:
    """Split `name` if its prefix selects a runtime, and otherwise give it whole to `current`."""
    prefix, slash, rest = name.partition("/")
    agents, providers = runtime_entries(config.settings), all_providers(config.settings.registry)
    if not slash or prefix not in (*agents, *providers):
        return current, name
    here = None if current in agents else find_endpoint(config, current).provider
    if name.startswith(traits_for(here).whole_ids):
        return current, name
    if isinstance(providers.get(prefix), Preset) and may_be_gateway(here):
        labels = _listed_labels()
        if name not in labels or f"{current}/{name}" in labels:
            return current, name
    return prefix, name if name.startswith(traits_for(providers.get(prefix)).whole_ids) else rest


async def switch_when_idle(controller: SessionController, runtime: str, model: str | None) -> None:
    """Move the session to a runtime and model once it is free. Esc cancels the move."""
    await controller.ui.run_exclusive(_("Working"), lambda: controller.switch(runtime, model))


async def _pick_model(controller: SessionController) -> tuple[str, str]:
    ui = controller.ui
    session = controller.session
    current = (session.runtime_id, session.model)
    endpoints = {one.provider.id: one for one in ready_endpoints(ui.config, search=True)}
    agents = runtime_entries(ui.config.settings)
    names = [*endpoints, *agents]
    waiting, failed = set(names), list[str]()
    heading = (_("Model"), _("Window"), _("$/M in, out"), _("Reasoning"))
    picker = PickerDialog(_("Model"), [], heading, current)

    def refill() -> None:
        choices = [choice for name in names for choice in _cached_models.get(name, ())]
        if all(choice.value != current for choice in choices):
            choices.insert(0, PickerItem(current, "/".join(current), ["", "", ""]))
        picker.set_choices(choices)
        unlisted = _("cannot list: {names}", names=", ".join(failed)) if failed else ""
        picker.note = _("refreshing…") if waiting else unlisted
        ui.terminal.request_repaint()

    async def refresh(name: str) -> None:
        if name in agents:
            _cached_models[name] = _agent_choices(await probe(name, ui.config))
        else:
            found = await list_provider_models(ui.config, endpoints[name], refresh=True)
            _cached_models[name] = _provider_choices(found)
            is_optional = name == OLLAMA or is_absent_server(ui.config, found)
            if found.problem and (not is_optional or name == session.runtime_id):
                failed.append(name)
        waiting.discard(name)
        refill()

    refill()
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(refresh(name)) for name in names]
        chosen: tuple[str, str] = await ui.ask(picker)
        for task in tasks:
            task.cancel()
    return chosen


def _provider_choices(found: ProviderModelList) -> list[PickerItem]:
    words = {"free": _("free"), "unknown": _("unknown")}
    choices = []
    for model in found.models:
        window, _output, price, reasoning = model.columns()
        details = [window, words.get(price, price), reasoning]
        choices.append(
            PickerItem((model.provider, model.id), f"{model.provider}/{model.id}", details)
        )
    return choices


def _agent_choices(offer: RuntimeOffer | UnavailableRuntime | None) -> list[PickerItem]:
    if not isinstance(offer, RuntimeOffer):
        return []
    return [
        PickerItem(
            (offer.id, model.id),
            f"{offer.id}/{model.id}",
            ["-", offer.cost_class, " ".join(control_names(model.reasoning)) or "-"],
        )
        for model in (OfferedModel("auto"), *offer.models)
    ]


async def _reasoning(controller: SessionController, word: str) -> None:
    session = controller.session
    status = session.runtime_status()
    choices = list(status.choices)
    if word:
        settings = convert_or_raise({"reasoning": expand_reasoning(word)}, Settings, "/reasoning")
        session.request_reasoning(settings.reasoning or DefaultReasoning())
    elif len(choices) == 1 and status.requested == choices[0]:
        controller.ui.view.print_text(_("This model declares no reasoning control."))
    else:
        place = choices.index(status.effective) if status.effective in choices else -1
        session.request_reasoning(choices[(place + 1) % len(choices)])


def _model_names(controller: SessionController) -> list[str]:
    return _listed_labels()


def _listed_labels() -> list[str]:
    return [choice.label for choices in list(_cached_models.values()) for choice in choices]


def _reasoning_levels(controller: SessionController) -> list[str]:
    ui = controller.ui
    return [str(choice) for choice in ui.status.runtime.choices] if ui.status else []


COMMANDS = (
    SlashCommand("model", N_("choose a model"), _model, _model_names, exclusive=True),
    SlashCommand("reasoning", N_("cycle or set the reasoning"), _reasoning, _reasoning_levels),
)
