"""`soba runs`: the records of past runs."""

import asyncio
import json
import sys
from pathlib import Path
from typing import Any

from soba.cli.arguments import CommandParser, add_setting_flags, count_or_all, load_config
from soba.cli.output import print_json
from soba.cli.table import print_table
from soba.config.credentials import known_secrets
from soba.core import formatting
from soba.core.errors import SessionError
from soba.core.text import escape_control_characters, strip_control_characters
from soba.store import run_records
from soba.system.files import find_by_id, newest_first


def main(arguments: list[str]) -> int:
    """Run `soba runs` with its arguments, and return the exit code."""
    parser = CommandParser(
        prog="soba runs",
        usage="soba runs list [-n COUNT] [--json] | show [RUN] [--json] | diff [RUN]",
        description="list  the latest runs\n"
        "show  what a run did, and what was approved\n"
        "diff  what a run changed in this workspace\n\n"
        "RUN is an id, or the start of its random part. The default is the latest.",
    )
    parser.add_argument("action", nargs="?", choices=("list", "show", "diff"), default="list")
    parser.add_argument("run", metavar="RUN", nargs="?")
    parser.add_argument(
        "-n", dest="count", type=count_or_all, default=20, help="how many to list; 0 is all"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_setting_flags(parser, hidden=True)
    parsed = parser.parse_intermixed_args(arguments)
    config = load_config(parsed)
    folder = config.home.runs
    if parsed.action == "diff":
        from soba.snapshots.patch import diff, patch
        from soba.snapshots.repository import snapshot_repository

        snapshots, secrets = snapshot_repository(config), known_secrets(config)
        if sys.stdout.isatty():
            print(
                strip_control_characters(secrets.scrub(asyncio.run(diff(snapshots, parsed.run)))),
                end="",
            )
        else:  # a pipe gets every byte as it is, whatever the encoding, so that the patch applies
            text = asyncio.run(patch(snapshots, parsed.run)).decode(errors="surrogateescape")
            sys.stdout.buffer.write(secrets.scrub(text).encode(errors="surrogateescape"))
    elif parsed.action == "show":
        latest = next((path.stem for path in newest_first(folder)), "")
        if not latest:
            raise SessionError("There are no runs yet.")
        _show(find_by_id(folder, parsed.run or latest, "run"), parsed.json)
    else:
        _list(newest_first(folder)[: parsed.count or None], parsed.json)
    return 0


def _summary(path: Path) -> dict[str, Any]:
    entries = list(run_records.read_record(path))
    found = {entry.get("type"): entry for entry in entries}
    contacts = (entry for entry in entries if entry["type"] == "host_contacted")
    start, result = found.get("run_started", {}), found.get("run_finished", {}).get("result", {})
    return {
        "id": path.stem,
        "time": found.get("record", {}).get("time", ""),
        **{key: start.get(key, "") for key in ("session_id", "workspace", "runtime", "model")},
        "status": result.get("status", "unfinished"),
        **{
            key: result.get(key)
            for key in ("usage", "cost", "changed", "verified", "changed_tests")
        },
        "cost_estimated": bool(result.get("cost_estimated")),
        "hosts": list(dict.fromkeys(str(entry.get("host")) for entry in contacts)),
    }


def _list(paths: list[Path], as_json: bool) -> None:
    runs = [_summary(path) for path in paths]
    if as_json:
        print_json(runs, indent=2)
        return
    rows = [
        (
            run["id"],
            formatting.local_time(run["time"]),
            run["status"],
            f"{run['runtime']}/{run['model']}",
            "unknown"
            if run["cost"] is None
            else formatting.run_cost(run["cost"], run["cost_estimated"]),
            run["workspace"],
        )
        for run in runs
    ]
    print_table(("RUN", "TIME", "STATUS", "MODEL", "COST", "WORKSPACE"), rows)


def _show(path: Path, as_json: bool) -> None:
    entries = list(run_records.read_record(path))
    if as_json:
        print_json(_summary(path) | {"events": entries}, indent=2)
        return
    for entry in entries:
        time, kind = formatting.local_time(entry.pop("time", "")), entry.pop("type", "")
        if isinstance(inner := entry.get("event"), dict):  # of a sub-agent
            kind, entry = f"{entry.get('agent')}: {inner.pop('type', '')}", inner
        fields = entry.get("result") or entry.get("request") or entry
        shown = [
            f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
            for key, value in fields.items()
            if key not in ("seq", "call_id", "parent_run_id") and value not in (None, "", [])
        ]
        print(escape_control_characters(f"{time}  {kind:<19} {' '.join(shown)}"))
