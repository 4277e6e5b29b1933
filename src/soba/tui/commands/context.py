"""The window, and compaction."""

from soba.core.formatting import tokens
from soba.tui.commands import Command, one_of
from soba.tui.interface import Interface
from soba.tui.language import N_, _

_SWITCH = ("on", "off")


async def _compact(ui: Interface, argument: str) -> None:
    conductor = ui.conductor
    result = await ui.alone(_("Working"), lambda: conductor.session.compact(conductor.listen))
    if result and result.error:
        ui.view.fail(result.error.message)


async def _auto_compact(ui: Interface, word: str) -> None:
    runtime = ui.conductor.session.runtime
    runtime.auto_compact = one_of(word, _SWITCH) == "on" if word else not runtime.auto_compact
    if runtime.auto_compact:
        ui.view.say(_("Compaction is automatic."))
    else:
        ui.view.say(_("Compaction waits until the window is full."))


async def _context(ui: Interface, argument: str) -> None:
    session = ui.conductor.session
    standing, usage = session.standing(), session.meter.usage
    rows = [(_("In use"), tokens(standing.tokens))]
    if limits := standing.limits:
        rows += [
            (_("Soft limit"), tokens(limits.soft)),
            (_("Hard limit"), tokens(limits.hard)),
            (_("Window"), "~" * standing.assumed + tokens(limits.window)),
            (_("Kept at compaction"), tokens(limits.keep)),
        ]
    counts = {"sent": usage.input_tokens, "cached": usage.cached_tokens, "got": usage.output_tokens}
    so_far = _(
        "{sent} in ({cached} cached), {got} out", **{k: tokens(n) for k, n in counts.items()}
    )
    rows += [(_("Messages"), str(len(session.conversation.messages))), (_("So far"), so_far)]
    ui.view.pairs(rows)
    if limits and limits.broken:
        ui.view.warn(limits.warning)


async def _capsule(ui: Interface, argument: str) -> None:
    conversation = ui.conductor.session.conversation
    if conversation.capsule:
        ui.view.say(conversation.messages[0].text, "")
    else:
        ui.view.say(_("This session has no capsule yet."))


COMMANDS = (
    Command("compact", N_("replace old history with a capsule"), _compact, alone=True),
    Command(
        "auto-compact", N_("turn early compaction on or off"), _auto_compact, lambda ui: _SWITCH
    ),
    Command("context", N_("show the tokens in use, and the limits"), _context),
    Command("capsule", N_("show the capsule"), _capsule),
)
