"""The interface's notice about the toolchain variables that commands do not get."""

from soba.config.withheld_variables import take_unannounced_variables
from soba.tui.interface import TerminalUI
from soba.tui.language import _
from soba.tui.scrollback import plain_text


def announce_withheld_variables(ui: TerminalUI) -> None:
    """Name the withheld variables and the command that passes them, once for each variable."""
    if not (withheld := take_unannounced_variables(ui.config)):
        return
    if withheld.names:
        names = ", ".join(withheld.names)
        ui.view.print_text(_("Commands do not get {names}.", names=names), "warning")
    if withheld.configure:
        ui.view.print_text(_("To pass them, run this and start Soba again:"))
        # Only the terminal may wrap it, or it would not be one line when it is copied.
        ui.terminal.print(plain_text(f"  {withheld.configure}", "bold"), wrap=False)
    elif withheld.names:
        ui.view.print_text(_("To pass them, add them to `commandEnv` in the --config file."))
    for name in withheld.with_credentials:
        warning = _(
            "Commands do not get {name}, which seems to hold a credential. "
            "Add it to `commandEnv` only if the model may see it.",
            name=name,
        )
        ui.view.print_text(warning, "warning")
