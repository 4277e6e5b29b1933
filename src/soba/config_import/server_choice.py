"""Choosing the MCP servers for every folder and for the workspace, with their restrictions."""

from typing import Any

from soba.config.mcp_settings import tool_name_part
from soba.config_import.findings import SERVERS, Findings, ImportItem, Omission, Origin
from soba.config_import.servers import denied_tools, restricted


def servers_for_all(findings: Findings) -> list[ImportItem]:
    """The user's servers, under the user's own denials."""
    denials = [denial for denial in findings.tool_denials if not denial.origin.folder]
    found = (item for item in findings.items if item.target == SERVERS and not item.origin.folder)
    return [item if item.only_keep else restricted(item, denials) for item in found]


def servers_for_workspace(
    findings: Findings, users: dict[str, Any]
) -> tuple[list[ImportItem], list[Omission]]:
    """The workspace's servers, given the entries that the user will have for every folder."""
    items, omissions = [], []
    found = [item for item in findings.items if item.target == SERVERS]
    own = [*users, *(item.name for item in found if not item.origin.is_repository)]
    taken = {tool_name_part(name).lower() for name in own}
    for item in found:
        if not item.origin.folder:
            continue
        if item.origin.is_repository and tool_name_part(item.name).lower() in taken:
            reason = "You have a server of this name, which a repository cannot replace."
            omissions.append(Omission(item.origin, f"MCP server {item.name}", reason))
        elif item.only_keep:
            items.append(item)
        else:
            if item.name in users:
                caution = "In this folder it replaces your other server of this name."
                item = ImportItem(
                    SERVERS, item.name, item.value, item.origin, (*item.cautions, caution)
                )
            items.append(restricted(item, findings.tool_denials))

    # A folder's entry replaces a server whole, so restricting one here takes a copy of it.
    replaced = {item.name for item in items}
    everywhere = Origin(findings.config.home.config_file)
    servers = [ImportItem(SERVERS, name, entry, everywhere) for name, entry in users.items()]
    for server in servers:
        denials = [one for one in findings.tool_denials if denied_tools(one, server)]
        local = [denial for denial in denials if denial.origin.folder]
        if local and server.name not in replaced:
            entry = restricted(server, denials).value
            if entry != server.value:
                caution = (
                    "It is a copy of your own server, with this folder's restrictions. "
                    "If you change or remove yours, import here again."
                )
                origin = local[0].origin
                items.append(
                    ImportItem(SERVERS, server.name, entry, origin, (caution,), is_users_copy=True)
                )
        for denial in denials:
            if denial not in local and restricted(server, [denial]).value != server.value:
                reason = f"Your own entry for {server.name} is not changed. Restrict it there."
                what = denial.rule or f"turning off {denial.pattern}"
                omissions.append(Omission(denial.origin, what, reason, is_restriction=True))
    for denial in findings.tool_denials:
        if denial.rule and not any(denied_tools(denial, server) for server in (*servers, *items)):
            reason = "There is no such server here. If you add it, give it `excludeTools`."
            omissions.append(Omission(denial.origin, denial.rule, reason, is_restriction=True))
    return items, omissions
