"""Loads the data that the web pages' templates show, and defines their filters."""

import shlex
import time
from contextlib import suppress
from typing import Any

import msgspec
import sqlalchemy as sa

from soba.core import formatting
from soba.core.events import ApprovalRequested
from soba.hub import accounts, admin, billing, machines, runs, tables
from soba.hub.event_log import has_type
from soba.hub.run_states import run_state
from soba.hub.tickets import TicketOwner

_MAX_RUNS = 20
_MAX_EVENTS = 2000
_RECENT_EVENTS = 1000
_MAX_MACHINES = 50
_MAX_TEXT_CHARS = 20_000
_STEP_EVENTS = ("message", "notice", "tool_started", "tool_finished")


def time_ago(timestamp: float) -> str:
    """Format a Unix time as a rough age, such as `3 h ago`."""
    minutes = int(time.time() - timestamp) // 60
    for size, unit in ((1440, "d"), (60, "h"), (1, "min")):
        if minutes >= size:
            return f"{minutes // size} {unit} ago"
    return "just now"


def with_name_flag(fix: str, name: str) -> str:
    """Add `--name` to a suggested `soba-worker pair` command.

    The worker does not store the name that it paired under, so its own suggestion lacks it.
    """
    return f"{fix} --name={shlex.quote(name)}" if fix.startswith("soba-worker pair ") else fix


def owner_page(db: sa.Connection, viewer: TicketOwner) -> dict[str, Any]:
    """Load a user's machines, latest runs and unanswered questions."""
    app = accounts.find_app(db, viewer.app_id or "")
    own = runs.SELECT_RUNS.filter_by(app_id=app.id, user_id=viewer.user)
    latest = db.execute(own.order_by(tables.runs.c.created.desc()).limit(_MAX_RUNS)).all()
    running = db.execute(own.filter_by(finished=None).order_by(tables.runs.c.created)).all()
    return {
        "app": app.name,
        "machines": machines.list_for_user(db, app.id, viewer.user or ""),
        "runs": [(run_state(db, run), _title(db, run)) for run in latest],
        "questions": [question for run in running for question in _open_questions(db, run)],
    }


def run_page(db: sa.Connection, run: runs.RunRow) -> dict[str, Any]:
    """Load a run's state, prompt, latest steps and unanswered questions."""
    events = tables.events.c
    # Deltas matter only at the end, and must not crowd out the steps before them.
    wanted = (events.seq > run.last_seq - _RECENT_EVENTS) | has_type(_STEP_EVENTS)
    query = sa.select(events.data).filter_by(run_id=run.id).where(wanted)
    stored = db.scalars(query.order_by(events.seq.desc()).limit(_MAX_EVENTS + 1)).all()
    steps: list[dict[str, Any]] = []
    calls: dict[str, dict[str, Any]] = {}
    preview = ""
    # A machine wrote these, so no field is relied on to be there, or to be text.
    for data in reversed(stored[:_MAX_EVENTS]):
        event = msgspec.json.decode(data)
        kind, text = event["type"], str(event.get("text") or event.get("message") or "")
        if kind == "text_delta":
            preview += text
        elif kind not in ("reasoning_delta", "run_finished"):  # a lost run may end in mid-reply
            preview = ""
        if kind in ("message", "notice") and text.strip() and event.get("code") != "progress":
            steps.append({"kind": kind, "text": text[:_MAX_TEXT_CHARS]})
        elif kind == "tool_started" and isinstance(arguments := event.get("arguments"), dict):
            name = str(event.get("name"))
            about = formatting.one_line(formatting.call_subject(name, arguments), 200)
            state = "running" if run.finished is None else "unknown"
            shown = {"name": name, "about": about, "state": state, "text": ""}
            steps.append({"kind": "call", "seq": event["seq"], **shown})
            calls[event.get("call_id", "")] = steps[-1]
        elif kind == "tool_finished" and (call := calls.get(event.get("call_id", ""))):
            call["state"] = "failed" if event.get("is_error") else "completed"
            call["text"] = str(event.get("diff") or text)[:_MAX_TEXT_CHARS]
    if preview:
        steps.append({"kind": "message", "text": preview[-_MAX_TEXT_CHARS:]})
    return {
        "run": run_state(db, run),
        "prompt": _prompt(db, run)[:_MAX_TEXT_CHARS],
        "steps": steps,
        "truncated": len(stored) > _MAX_EVENTS,
        "questions": _open_questions(db, run),
    }


def operator_page(db: sa.Connection) -> list[dict[str, Any]]:
    """Load every app with its keys, latest machines and spending this month."""
    apps = admin.list_apps(db)
    for app in apps:
        paired = tables.machines.select().filter_by(app_id=app["id"])
        rows = db.execute(paired.order_by(tables.machines.c.created.desc()).limit(_MAX_MACHINES))
        app["machines"] = [(machines.describe(row), row.user_id) for row in rows]
        app["key_list"] = admin.list_keys(db, app["id"])
        spent = tables.spending.select().filter_by(app_id=app["id"], month=billing.current_month())
        app["spending"] = db.execute(spent.order_by(tables.spending.c.cost_class)).all()
    return apps


def _prompt(db: sa.Connection, run: runs.RunRow) -> str:
    return request.prompt if (request := runs.load_request(db, run)) else "(deleted)"


def _title(db: sa.Connection, run: runs.RunRow) -> str:
    return formatting.one_line(_prompt(db, run), 120)


def _open_questions(db: sa.Connection, run: runs.RunRow) -> list[dict[str, Any]]:
    waits, events = tables.waits, tables.events
    unanswered = sa.select(waits.c.seq).filter_by(run_id=run.id, kind="question", reply=None)
    found = []
    for data in db.scalars(
        sa.select(events.c.data).filter_by(run_id=run.id).where(events.c.seq.in_(unanswered))
    ):
        with suppress(ValueError):
            found.append(msgspec.json.decode(data, type=ApprovalRequested))
    name = sa.select(tables.machines.c.name).filter_by(id=run.machine_id)
    return [{"event": one, "task": _title(db, run), "machine": db.scalar(name)} for one in found]
