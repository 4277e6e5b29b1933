"""Moving the session to another runtime."""

from soba.config.providers import AGENTS, all_providers
from soba.runtimes.detection import detect
from soba.tui.commands import Command
from soba.tui.commands.models import switch
from soba.tui.dialogues import Choice, Picker
from soba.tui.interface import Interface
from soba.tui.language import N_, _


async def _runtime(ui: Interface, name: str) -> None:
    if not name and (report := await ui.alone(_("Working"), lambda: detect(ui.config))):
        for withheld in report.withheld:
            ui.view.say(f"{withheld.id}: {withheld.reason} → {withheld.fix}")
        choices = [
            Choice(
                offer.id,
                offer.id,
                [offer.cost_class, offer.default_model or "Auto", offer.version or ""],
            )
            for offer in report.offers
        ]
        heading = (_("Runtime"), _("Cost"), _("Model"), _("Version"))
        name = await ui.ask(Picker(_("Runtime"), choices, heading, ui.conductor.session.runtime.id))
    if name:
        await switch(ui, name, None)


def _names(ui: Interface) -> list[str]:
    return [*AGENTS, *all_providers(ui.config.settings.registry)]


COMMANDS = (
    Command(
        "runtime", N_("choose a runtime, and hand the session to it"), _runtime, _names, alone=True
    ),
)
