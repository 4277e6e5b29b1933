"""`/mcp`: the session's MCP servers and their tools."""

from soba.tui.commands.base import SlashCommand
from soba.tui.language import N_, _
from soba.tui.session_controller import SessionController


async def _mcp(controller: SessionController, argument: str) -> None:
    ui = controller.ui
    if not ui.config.settings.mcp_servers:
        ui.view.print_text(_("No MCP server is set up. Add one with: soba mcp add"))
        return
    await ui.run_exclusive(_("Working"), controller.session.wait_for_mcp_servers)
    servers = controller.session.mcp_servers()
    ui.view.print_pairs([(one.name, one.problem or ", ".join(one.tools)) for one in servers])


COMMANDS = (SlashCommand("mcp", N_("show the MCP servers and their tools"), _mcp, exclusive=True),)
