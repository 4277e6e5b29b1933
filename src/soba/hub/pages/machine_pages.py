"""The pages for connecting, listing and revoking machines, and for a runtime's default model."""

import asyncio
import time
from typing import Any
from urllib.parse import quote

import msgspec
import sqlalchemy as sa
from starlette.responses import Response

from soba.core.hub_protocol import SetDefaultModel
from soba.core.offers import RuntimeOffer
from soba.core.text import escape_control_characters
from soba.hub import accounts, completion_relay, machine_leases, machines
from soba.hub.api import revoke_machine
from soba.hub.errors import ApiError, not_found
from soba.hub.pages import machine_list, pairing
from soba.hub.pages.machine_list import ListedMachine, MachineList
from soba.hub.pages.page_request import PageRequest
from soba.hub.pages.paging import PageNumber
from soba.hub.tickets import TicketOwner

_CONFIRMATION_SECONDS = 8


async def connect(page: PageRequest) -> Response:
    """Show how to connect a machine: the owner's own, or for the operator a shared one."""
    return await _render_machines(page, "connect")


async def list_machines(page: PageRequest) -> Response:
    """Show an owner's machines, or an app's to the operator."""
    return await _render_machines(page, "machines")


async def _render_machines(page: PageRequest, template: str) -> Response:
    number = page.query("page", PageNumber, 1)

    def load(db: sa.Connection) -> dict[str, Any]:
        app = accounts.find_app(db, page.viewer.owner.app_id or page.path["app"])
        owner = TicketOwner(app.id) if page.viewer.is_operator else page.viewer.owner
        listed = machine_list.list_machines(db, owner, page.search, number)
        found = pairing_for(db, page, owner, listed, always=template == "connect")
        return {"app": app, "machines": listed, "pairing": found}

    return await page.render(template, **await page.hub.db.run(load))


def pairing_for(
    db: sa.Connection, page: PageRequest, owner: TicketOwner, listed: MachineList, *, always: bool
) -> pairing.Pairing | None:
    """Return a fresh code if the page `always` shows one, or if its advice needs one."""
    own = [one for one in listed.page.items if one.user == owner.user]
    if always or any(pairing.needs_code(one.fix) for m in own for one in m.info.withheld):
        return pairing.fresh_pairing(db, page.hub.options.url, owner, page.state.get("code", ""))
    return None


async def confirm_revoke(page: PageRequest) -> Response:
    """Name a machine, and ask whether to revoke it."""
    machine = await _find_machine(page)
    app = await page.hub.db.run(accounts.find_app, machine.app_id)
    back = _list_path(page, machine)
    return await page.render("revoke_machine", machine=machine, app_name=app.name, back=back)


async def revoke(page: PageRequest) -> Response:
    """Revoke a machine."""
    machine = await _find_machine(page)
    await revoke_machine(page.hub, machine.info.id)
    notice = f"Revoked {escape_control_characters(machine.info.name)} ({machine.info.id})."
    return page.done(notice, _list_path(page, machine))


async def show_runtime(page: PageRequest) -> Response:
    """Show one of a machine's runtimes, and its default model."""
    machine = await _find_machine(page)
    wanted = page.path["runtime"]
    withheld = next((one for one in machine.info.withheld if one.id == wanted), None)
    return await page.render(
        "runtime",
        machine=machine,
        offer=None if withheld else _find_offer(machine, wanted),
        withheld=withheld,
        back=_list_path(page, machine),
    )


async def set_default_model(page: PageRequest) -> Response:
    """Have a machine save a runtime's default model, and wait until it reports that it has."""
    machine, model = await _find_machine(page), page.form.get("model")
    offer = _find_offer(machine, page.path["runtime"])
    if machine.user != page.viewer.owner.user:  # the operator may change only a shared one
        raise ApiError(409, "not_owner", "Only the machine's owner can change this.")
    if not (connection := await page.hub.db.run(machine_leases.live_connection, machine.info.id)):
        raise ApiError(409, "offline", "The machine is offline, so nothing was saved.")
    if model and model not in (one.id for one in offer.models if not one.cost_class):
        raise ApiError(409, "no_model", "The machine no longer has that model.")
    message = msgspec.json.encode(SetDefaultModel(offer.id, model))
    page.hub.bus.send(completion_relay.connection_subject(connection), message)

    path = f"/machines/{machine.info.id}/runtimes/{quote(offer.id, safe='')}"
    if machine.chosen_models is None and not model:  # an older worker reports no such change
        return page.done("Asked the machine to use Auto.", path)
    saved = await _await_choice(page, offer.id, model, _chosen_model(machine, offer.id))
    return page.done(f"Saved. The default model is {escape_control_characters(saved)}.", path)


async def _await_choice(
    page: PageRequest, runtime_id: str, model: str | None, earlier: str | None
) -> str:
    """Wait until a machine reports a change to `model`, and name what it then uses.

    With no `model`, that may be one that the owner's other settings name.
    """
    deadline = time.monotonic() + _CONFIRMATION_SECONDS
    while time.monotonic() < deadline:
        chosen = _chosen_model(await _find_machine(page), runtime_id)
        if chosen == model or (not model and chosen != earlier):
            return chosen or "Auto"
        await asyncio.sleep(0.2)
    hint = "The worker's log may say why." if model else "Its other settings may name that model."
    raise ApiError(409, "unconfirmed", f"The machine has not confirmed the change. {hint}")


async def _find_machine(page: PageRequest) -> ListedMachine:
    owner = page.viewer.owner
    row = await page.hub.db.run(machines.find_owned, page.path["id"], owner.app_id, owner.user)
    return machine_list.describe(row)


def _find_offer(machine: ListedMachine, runtime_id: str) -> RuntimeOffer:
    if offer := next((one for one in machine.info.offers if one.id == runtime_id), None):
        return offer
    raise not_found("runtime on offer")


def _chosen_model(machine: ListedMachine, runtime_id: str) -> str | None:
    if machine.chosen_models is None:
        return _find_offer(machine, runtime_id).default_model
    return machine.chosen_models.get(runtime_id)


def _list_path(page: PageRequest, machine: ListedMachine) -> str:
    return f"/apps/{machine.app_id}/machines" if page.viewer.is_operator else "/machines"
