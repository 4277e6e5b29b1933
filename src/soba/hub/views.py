"""What each page shows."""

import shlex
import time
from contextlib import suppress
from typing import Any

import msgspec
import sqlalchemy as sa

from soba.core import formatting
from soba.core.events import ApprovalRequested
from soba.hub import accounts, admin, machines, runs, tables
from soba.hub.accounts import Holder
from soba.hub.api import state_of

_RUNS = 20
_EVENTS = 2000
_RECENT_EVENTS = 1000
_MACHINES = 50
_TEXT = 20_000
_STEP_STARTS = [
    b'{"type":"%b"' % kind for kind in (b"message", b"notice", b"tool_started", b"tool_finished")
]


def ago(moment: float) -> str:
    minutes = int(time.time() - moment) // 60
    for size, unit in ((1440, "d"), (60, "h"), (1, "min")):
        if minutes >= size:
            return f"{minutes // size} {unit} ago"
    return "just now"


def keeping_name(fix: str, name: str) -> str:
    """A machine does not keep the name that it paired under, so its advice cannot restate it."""
    return f"{fix} --name={shlex.quote(name)}" if fix.startswith("soba-worker pair ") else fix


def for_owner(db: sa.Connection, holder: Holder) -> dict[str, Any]:
    app = accounts.find_app(db, holder.app_id or "")
    own = runs.ROWS.filter_by(app_id=app.id, user_id=holder.user)
    latest = db.execute(own.order_by(tables.runs.c.created.desc()).limit(_RUNS)).all()
    running = db.execute(own.filter_by(finished=None).order_by(tables.runs.c.created)).all()
    return {
        "app": app.name,
        "machines": machines.serving(db, app.id, holder.user or ""),
        "runs": [(state_of(run), _title(db, run)) for run in latest],
        "questions": [question for run in running for question in _questions(db, run)],
    }


def for_run(db: sa.Connection, run: runs.Run) -> dict[str, Any]:
    events = tables.events.c
    # Deltas matter only at the end, and must not crowd out the steps before them.
    wanted = sa.or_(
        events.seq > run.last_seq - _RECENT_EVENTS,
        *(sa.func.substr(events.data, 1, len(start)) == start for start in _STEP_STARTS),
    )
    query = sa.select(events.data).filter_by(run_id=run.id).where(wanted)
    stored = db.scalars(query.order_by(events.seq.desc()).limit(_EVENTS + 1)).all()
    steps: list[dict[str, Any]] = []
    calls: dict[str, dict[str, Any]] = {}
    preview = ""
    # A machine wrote these, so no field is relied on to be there, or to be text.
    for data in reversed(stored[:_EVENTS]):
        event = msgspec.json.decode(data)
        kind, text = event["type"], str(event.get("text") or event.get("message") or "")
        preview = preview + text if kind == "text_delta" else preview * (kind == "reasoning_delta")
        if kind in ("message", "notice") and text.strip() and event.get("code") != "progress":
            steps.append({"kind": kind, "text": text[:_TEXT]})
        elif kind == "tool_started" and isinstance(arguments := event.get("arguments"), dict):
            name = str(event.get("name"))
            about = formatting.one_line(formatting.call_subject(name, arguments), 200)
            shown = {"name": name, "about": about, "state": "running", "text": ""}
            steps.append({"kind": "call", "seq": event["seq"], **shown})
            calls[event.get("call_id", "")] = steps[-1]
        elif kind == "tool_finished" and (call := calls.get(event.get("call_id", ""))):
            call["state"] = "failed" if event.get("is_error") else "completed"
            call["text"] = str(event.get("diff") or text)[:_TEXT]
    if preview:
        steps.append({"kind": "message", "text": preview[-_TEXT:]})
    return {
        "run": state_of(run),
        "prompt": _prompt(db, run)[:_TEXT],
        "steps": steps,
        "cut": len(stored) > _EVENTS,
        "questions": _questions(db, run),
    }


def for_operator(db: sa.Connection) -> list[dict[str, Any]]:
    apps = admin.list_apps(db)
    for app in apps:
        paired = tables.machines.select().filter_by(app_id=app["id"])
        rows = db.execute(paired.order_by(tables.machines.c.created.desc()).limit(_MACHINES))
        app["machines"] = [(machines.described(row), row.user_id) for row in rows]
        app["key_list"] = admin.list_keys(db, app["id"])
        spent = tables.spending.select().filter_by(app_id=app["id"], month=accounts.month())
        app["spending"] = db.execute(spent.order_by(tables.spending.c.cost_class)).all()
    return apps


def _prompt(db: sa.Connection, run: runs.Run) -> str:
    return request.prompt if (request := runs.request_of(db, run)) else "(deleted)"


def _title(db: sa.Connection, run: runs.Run) -> str:
    return formatting.one_line(_prompt(db, run), 120)


def _questions(db: sa.Connection, run: runs.Run) -> list[dict[str, Any]]:
    waits, events = tables.waits, tables.events
    open_ones = sa.select(waits.c.seq).filter_by(run_id=run.id, kind="question", reply=None)
    found = []
    for data in db.scalars(
        sa.select(events.c.data).filter_by(run_id=run.id).where(events.c.seq.in_(open_ones))
    ):
        with suppress(ValueError):
            found.append(msgspec.json.decode(data, type=ApprovalRequested))
    name = sa.select(tables.machines.c.name).filter_by(id=run.machine_id)
    return [{"event": one, "task": _title(db, run), "machine": db.scalar(name)} for one in found]
