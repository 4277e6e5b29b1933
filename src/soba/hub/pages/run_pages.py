"""An owner's overview, the list of their runs, and a run's page with its forms."""

from typing import Any

import sqlalchemy as sa
from starlette.responses import Response

from soba.core.hub_protocol import Count, Id
from soba.hub import dispatch, machines, runs, tables
from soba.hub.api import request_cancellation
from soba.hub.errors import ApiError, not_found
from soba.hub.http import validate
from soba.hub.pages import machine_list, machine_pages, rendering, run_list, run_steps
from soba.hub.pages.page_request import PageRequest
from soba.hub.pages.paging import PageNumber
from soba.hub.run_states import run_state

_OVERVIEW_MACHINES = 4
_OVERVIEW_ENDED_RUNS = 8


async def overview(page: PageRequest) -> Response:
    """Show an owner's first machines and latest runs, or how to connect a machine."""
    owner = page.viewer.owner

    def load(db: sa.Connection) -> dict[str, Any]:
        listed = machine_list.list_machines(db, owner, size=_OVERVIEW_MACHINES)
        has_own = any(not one.info.shared for one in listed.page.items)
        return {
            "machines": listed,
            "has_own_machine": has_own,
            "pairing": machine_pages.pairing_for(db, page, owner, listed, always=not has_own),
            "active": run_list.list_active(db, owner, "", 1),
            "ended": run_list.list_ended(db, owner, "", None, _OVERVIEW_ENDED_RUNS),
        }

    return await page.render("overview", **await page.hub.db.run(load))


async def list_runs(page: PageRequest) -> Response:
    """Show an owner's runs, with the active ones on top."""
    owner, search, db = page.viewer.owner, page.search, page.hub.db
    number, before = page.query("page", PageNumber, 1), page.query("before", Id)
    return await page.render(
        "runs",
        active=await db.run(run_list.list_active, owner, search, number),
        ended=await db.run(run_list.list_ended, owner, search, before),
        before=before,
    )


async def show_run(page: PageRequest) -> Response:
    """Show a run. An update of the page has only the steps that may have changed."""
    start = page.query("after", Count)
    settled = validate(page.state.get("settled"), Count | None, "The page's state")

    def load(db: sa.Connection) -> dict[str, Any]:
        run = _own_run(db, page)
        # A request may be many megabytes, and the page that is being updated has its prompt.
        request = None if page.is_from_script else runs.load_request(db, run)
        after = next((seq for seq in (settled, start) if seq is not None), None)
        machine = db.execute(tables.machines.select().filter_by(id=run.machine_id)).first()
        return {
            "run_id": run.id,
            "run": run_state(db, run),
            "title": run_list.title_of(db, run.id, run.title),
            "prompt": request
            and run_steps.start_of(request.prompt, run_steps.MAX_OUTPUT_CHARACTERS),
            "machine": machine and machines.describe(machine),
            "cancelling": run.cancelling,
            "awaits_receipt": bool(run.awaits_receipt),
            "steps": run_steps.read_steps(
                db, run, run_steps.latest_start(db, run) if after is None else after
            ),
        }

    return await page.render("run", **await page.hub.db.run(load))


async def whole_prompt(page: PageRequest) -> Response:
    """Give all of a prompt that its run's page has cut."""
    if not (request := await page.hub.db.run(lambda db: runs.load_request(db, _own_run(db, page)))):
        raise not_found("prompt")
    return rendering.plain_text(request.prompt)


async def whole_step(page: PageRequest) -> Response:
    """Give all of an answer, a command, an output or a diff that its run's page has cut."""
    seq = validate(page.path["seq"], Count, "The address")
    text = await page.hub.db.run(lambda db: run_steps.whole_text(db, _own_run(db, page), seq))
    if text is None:
        raise not_found("step")
    return rendering.plain_text(text)


async def cancel(page: PageRequest) -> Response:
    """Cancel a run."""
    run = await page.hub.db.run(_own_run, page)
    await request_cancellation(page.hub, run.id, run.app_id)
    notice = "Asked the run to stop." if run.finished is None else "The run had already ended."
    return page.done(notice, f"/runs/{run.id}")


async def answer(page: PageRequest) -> Response:
    """Answer a question. Only the first answer counts, and a later one is told so."""
    seq = validate(page.form.get("seq"), Count, "The question")
    allowed, owner = page.form.get("answer") == "allow", page.viewer.owner

    def store(db: sa.Connection, run: runs.RunRow) -> bool:
        # On a shared machine, the run's user is not the one whose answer counts.
        machines.find_owned(db, run.machine_id, owner.app_id, owner.user)
        try:
            reason = page.form.get("reason", "")
            return dispatch.store_reply(db, run, "question", seq, allowed, reason)
        except ApiError:
            return False

    run = await page.hub.db.run(_own_run, page)
    if not await page.hub.db.run(store, run):
        return page.done("That question was answered already, or has lapsed.", f"/runs/{run.id}")
    page.hub.notify_changed([run])
    return page.done("Allowed once." if allowed else "Denied.", f"/runs/{run.id}")


def _own_run(db: sa.Connection, page: PageRequest) -> runs.RunRow:
    return runs.find(db, page.path["id"], page.viewer.owner.app_id, page.viewer.owner.user)
