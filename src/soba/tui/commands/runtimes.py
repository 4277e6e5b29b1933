"""`/runtime`: moving the session to another runtime."""

import functools

from soba.config.providers import all_providers
from soba.config.runtime_registry import runtime_entries
from soba.runtimes.detection import detect
from soba.tui.commands.base import SlashCommand
from soba.tui.commands.models import switch_when_idle
from soba.tui.dialogs import PickerDialog, PickerItem
from soba.tui.language import N_, _
from soba.tui.session_controller import SessionController


async def _runtime(controller: SessionController, name: str) -> None:
    ui = controller.ui
    search = functools.partial(detect, ui.config, search=True)
    if not name and (report := await ui.run_exclusive(_("Working"), search)):
        for unavailable in report.withheld:
            ui.view.print_text(f"{unavailable.id}: {unavailable.reason} → {unavailable.fix}")
        choices = [
            PickerItem(
                offer.id,
                offer.id,
                [offer.cost_class, offer.default_model or "Auto", offer.version or ""],
            )
            for offer in report.offers
            if not offer.only_embeds
        ]
        heading = (_("Runtime"), _("Cost"), _("Model"), _("Version"))
        name = await ui.ask(
            PickerDialog(_("Runtime"), choices, heading, controller.session.runtime_id)
        )
    if name:
        await switch_when_idle(controller, name, None)


def _runtime_names(controller: SessionController) -> list[str]:
    settings = controller.ui.config.settings
    return [*runtime_entries(settings), *all_providers(settings.registry)]


COMMANDS = (
    SlashCommand(
        "runtime",
        N_("choose a runtime, and hand the session to it"),
        _runtime,
        _runtime_names,
        exclusive=True,
    ),
)
