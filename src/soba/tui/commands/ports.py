"""`/publish` and `/unpublish`: which sandboxed servers the user can reach."""

import re

from soba.core.errors import ConfigError
from soba.core.ports import PortState, PortStatus
from soba.tui.commands.base import SlashCommand
from soba.tui.language import N_, _
from soba.tui.session_controller import SessionController

_DESCRIPTIONS: dict[PortState, str] = {
    "published": N_("published at {url}"),
    "private": N_("inside the sandbox only. To reach it: /publish {port}"),
    "taken": N_("not published: another program on this machine is using the port"),
    "listed": N_("not published: network.allow lists it as a service on this machine"),
    "closed": N_("not published in read-only mode"),
    "failed": N_("not published: {error}"),
}


async def _publish(controller: SessionController, argument: str) -> None:
    view, session = controller.ui.view, controller.session
    if not argument:
        if statuses := session.ports():
            view.print_pairs([(str(one.port), _describe(one)) for one in statuses])
        else:
            view.print_text(_("No sandboxed server is listening."))
        return
    port = _parse_port(argument)
    if not (status := await session.publish_port(port)):
        view.print_text(
            _("Port {port} will be published when a sandboxed server listens on it.", port=port)
        )
        return
    show = view.print_text if status.state == "published" else view.print_warning
    show(_("Port {port}: {state}", port=port, state=_describe(status)))


async def _unpublish(controller: SessionController, argument: str) -> None:
    port = _parse_port(argument)
    controller.session.unpublish_port(port)
    controller.ui.view.print_text(_("Port {port} is not published.", port=port))


def _describe(status: PortStatus) -> str:
    return _(_DESCRIPTIONS[status.state], port=status.port, url=status.url, error=status.error)


def _parse_port(text: str) -> int:
    if not (re.fullmatch(r"[0-9]{1,5}", text) and 1 <= int(text) <= 65535):
        raise ConfigError(_("Give one port, from 1 to 65535."))
    return int(text)


def _ports(controller: SessionController, *, published: bool) -> list[str]:
    statuses = controller.session.ports(refresh=False)  # completion runs in another thread
    return [str(one.port) for one in statuses if (one.state == "published") == published]


# Their names must be typed in full, so that `/p` still means `/permissions`.
COMMANDS = (
    SlashCommand(
        "publish",
        N_("list the sandbox's servers, or open one at your localhost"),
        _publish,
        lambda controller: _ports(controller, published=False),
        needs_full_name=True,
    ),
    SlashCommand(
        "unpublish",
        N_("close a published port"),
        _unpublish,
        lambda controller: _ports(controller, published=True),
        needs_full_name=True,
    ),
)
