"""Choosing the model and its reasoning, for this sitting only."""

import asyncio

from soba.config.providers import AGENTS, OLLAMA, all_providers
from soba.config.setting_names import long_reasoning
from soba.config.settings import Settings
from soba.config.validation import convert_or_raise
from soba.core.models import ProviderDefault
from soba.core.offers import Offer, OfferedModel, UnavailableRuntime
from soba.models.reasoning import controls
from soba.runtimes.detection import probe
from soba.runtimes.model_inventory import ModelInventory, inventory, ready_endpoints
from soba.tui.commands import Command
from soba.tui.dialogues import Choice, Picker
from soba.tui.interface import Interface
from soba.tui.language import N_, _

_known: dict[str, list[Choice]] = {}
"""Each provider's models as last seen, which the picker shows while it asks again."""


async def _model(ui: Interface, name: str) -> None:
    runtime = ui.conductor.session.runtime
    prefix, slash, rest = name.partition("/")
    chosen = (runtime.id, name)
    if slash and prefix in (*AGENTS, *all_providers(ui.config.settings.registry)):
        chosen = (prefix, rest)
    if name or (chosen := await _pick(ui)):
        await switch(ui, *chosen)


async def switch(ui: Interface, runtime: str, model: str | None) -> None:
    await ui.alone(_("Working"), lambda: ui.conductor.switch(runtime, model))


async def _pick(ui: Interface) -> tuple[str, str]:
    runtime = ui.conductor.session.runtime
    current = (runtime.id, runtime.model)
    endpoints = {endpoint.provider.id: endpoint for endpoint in ready_endpoints(ui.config)}
    names = [*endpoints, *AGENTS]
    waiting, failed = set(names), list[str]()
    heading = (_("Model"), _("Window"), _("$/M in, out"), _("Reasoning"))
    picker = Picker(_("Model"), [], heading, current)

    def refill() -> None:
        choices = [choice for name in names for choice in _known.get(name, ())]
        if all(choice.value != current for choice in choices):
            choices.insert(0, Choice(current, "/".join(current), ["", "", ""]))
        picker.fill(choices)
        unlisted = _("cannot list: {names}", names=", ".join(failed)) if failed else ""
        picker.note = _("refreshing…") if waiting else unlisted
        ui.terminal.repaint()

    async def refresh(name: str) -> None:
        if name in AGENTS:
            _known[name] = _agent_choices(await probe(name, ui.config))
        else:
            found = await inventory(ui.config, endpoints[name], refresh=True)
            _known[name] = _choices(found)
            if found.problem and (name != OLLAMA or name == runtime.id):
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


def _choices(found: ModelInventory) -> list[Choice]:
    words = {"free": _("free"), "unknown": _("unknown")}
    choices = []
    for model in found.models:
        window, _output, price, reasoning = model.columns()
        details = [window, words.get(price, price), reasoning]
        choices.append(Choice((model.provider, model.id), f"{model.provider}/{model.id}", details))
    return choices


def _agent_choices(offer: Offer | UnavailableRuntime) -> list[Choice]:
    if isinstance(offer, UnavailableRuntime):
        return []
    return [
        Choice(
            (offer.id, model.id),
            f"{offer.id}/{model.id}",
            ["-", offer.cost_class, " ".join(controls(model.reasoning)) or "-"],
        )
        for model in (OfferedModel("auto"), *offer.models)
    ]


async def _reasoning(ui: Interface, word: str) -> None:
    session = ui.conductor.session
    standing = session.standing()
    choices = list(standing.choices)
    if word:
        settings = convert_or_raise({"reasoning": long_reasoning(word)}, Settings, "/reasoning")
        session.request_reasoning(settings.reasoning or ProviderDefault())
    elif len(choices) == 1 and standing.requested == choices[0]:
        ui.view.say(_("This model declares no reasoning control."))
    else:
        place = choices.index(standing.effective) if standing.effective in choices else -1
        session.request_reasoning(choices[(place + 1) % len(choices)])


def _model_names(ui: Interface) -> list[str]:
    return [choice.label for choices in list(_known.values()) for choice in choices]


def _levels(ui: Interface) -> list[str]:
    return [str(choice) for choice in ui.status.standing.choices] if ui.status else []


COMMANDS = (
    Command("model", N_("choose a model"), _model, _model_names, alone=True),
    Command("reasoning", N_("cycle or set the reasoning"), _reasoning, _levels),
)
