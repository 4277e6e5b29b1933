"""`soba hub`: serve a hub, and manage its apps and keys."""

import argparse
import contextlib
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from soba.cli.arguments import Parser
from soba.cli.output import print_json
from soba.cli.table import print_table
from soba.config.extras import require_extra
from soba.config.home import find_home
from soba.config.providers import env_value
from soba.core import formatting
from soba.core.errors import ConfigError

if TYPE_CHECKING:
    from soba.hub.database import Database

DEFAULT_PORT = 8787


def amount(text: str) -> float:
    if not 0 <= (value := float(text)) <= 1e9:
        raise ValueError(text)
    return value


def count(text: str) -> int:
    if not 0 < (value := int(text)) < 2**31:
        raise ValueError(text)
    return value


def _parser() -> Parser:
    parser = Parser(prog="soba hub", description="The server through which apps reach machines.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def leaf(holder: Any, name: str, summary: str, *words: str) -> argparse.ArgumentParser:
        made: argparse.ArgumentParser = holder.add_parser(
            name, help=summary, description=f"{summary.capitalize()}."
        )
        for word in words:
            made.add_argument(word.lower(), metavar=word)
        made.add_argument(
            "--database",
            metavar="URL",
            help="a file, or postgresql://…; by default hub.db in Soba's home",
        )
        if name != "serve":
            made.add_argument("--json", action="store_true", help="print JSON")
        return made

    serve = leaf(commands, "serve", "run the hub").add_argument
    serve("--host", default="127.0.0.1", help="the address to listen on; by default loopback")
    serve("--port", type=int, default=DEFAULT_PORT, help=f"by default {DEFAULT_PORT}")
    serve("--url", help="where people and machines reach it, if not at that address")
    serve(
        "--with-worker", action="store_true", help="also pair this machine, and print an app's key"
    )
    serve(
        "--retention-days",
        type=amount,
        default=7,
        metavar="N",
        help="how long run content is kept; by default 7",
    )
    serve(
        "--grace-seconds",
        type=amount,
        default=120,
        metavar="N",
        help="how long a run waits for its machine; by default 120",
    )
    serve("--nats", metavar="URL", help="the NATS server that joins replicas on one PostgreSQL")
    serve(
        "--drain-seconds",
        type=amount,
        default=30,
        metavar="N",
        help="how long SIGTERM waits for hosted runs and completions; by default 30",
    )
    serve("--config", metavar="FILE", help="a file over your own, for the hosted providers")

    apps = commands.add_parser("app", help="create, list and change apps").add_subparsers(
        dest="action", required=True
    )
    leaf(apps, "list", "list the apps")
    for made in (
        leaf(apps, "create", "create an app, and print its key once", "NAME"),
        leaf(apps, "set", "change an app's limits", "APP"),
    ):
        made.add_argument(
            "--monthly-budget", type=amount, metavar="USD", help="for the hub's own providers"
        )
        made.add_argument("--rate-limit", type=count, metavar="N", help="requests a minute")
    keys = commands.add_parser("key", help="list, create, rotate and revoke keys").add_subparsers(
        dest="action", required=True
    )
    leaf(keys, "list", "list an app's keys", "APP")
    leaf(keys, "create", "give an app another key", "APP")
    leaf(keys, "rotate", "revoke a key, and print the one that replaces it", "KEY_ID")
    leaf(keys, "revoke", "revoke a key", "KEY_ID")
    leaf(commands, "pair", "print a code for a machine that serves all of an app's users", "APP")
    leaf(commands, "link", "print a sign-in link for the operator").add_argument(
        "--url", help="the hub's address; by default where its SQLite file was last served"
    )
    leaf(commands, "move", "copy a stopped hub's file into an empty database").add_argument(
        "--to", metavar="URL", help="postgresql://…; by default SOBA_HUB_DATABASE"
    )
    return parser


def main(arguments: list[str]) -> int:
    parsed = _parser().parse_args(arguments)
    require_extra(
        "hub", "alembic", "jinja2", "prometheus_client", "sqlalchemy", "starlette", "uvicorn"
    )
    from sqlalchemy.exc import OperationalError

    from soba.hub import db_copy, engines
    from soba.hub.database import Database, cause_of
    from soba.hub.errors import ApiError

    usual = env_value("SOBA_HUB_DATABASE")
    if parsed.command == "move" and usual and not engines.file_of(usual):
        parsed.to, usual = parsed.to or usual, None
    address = parsed.database or usual or str(find_home().state / "hub.db")
    file = engines.file_of(address)
    if parsed.command == "move" and (not (file and parsed.to) or engines.file_of(parsed.to)):
        raise ConfigError("A hub moves from a SQLite --database --to a postgresql:// URL.")
    begins = parsed.command in ("serve", "link") or getattr(parsed, "name", None) is not None
    if file and not (begins or file.is_file()):
        raise ConfigError(f"There is no hub at {file}. Start one: soba hub serve")
    served_at = file and file.with_name(f"{file.name}.url")
    if parsed.command == "link" and not parsed.url:
        known = served_at and served_at.is_file() and served_at.read_text().strip()
        parsed.url = known or f"http://127.0.0.1:{DEFAULT_PORT}"
    with contextlib.closing(Database(address)) as database:
        if parsed.command == "serve":
            from soba.cli.hub_serve import serve

            return serve(database, parsed, served_at)
        try:
            moves = parsed.command == "move"
            found = db_copy.move(database, parsed.to) if moves else _manage(database, parsed)
            _show(found, parsed.json)
        except OperationalError as error:
            raise ConfigError(f"The database failed: {cause_of(error)}.") from error
        except ApiError as error:
            raise ConfigError(str(error)) from error
    return 0


def _manage(
    database: "Database", parsed: argparse.Namespace
) -> dict[str, Any] | list[dict[str, Any]]:
    from soba.hub import accounts, admin

    with database.engine.begin() as db:
        app = accounts.find_app(db, parsed.app) if "app" in parsed else None
        app_id = app.id if app else ""
        match parsed.command, getattr(parsed, "action", None):
            case "app", "create":
                if not (parsed.name.strip() and parsed.name.isprintable()) or parsed.name[200:]:
                    raise ConfigError("An app's name is 1 to 200 characters that can be printed.")
                rate = parsed.rate_limit or accounts.DEFAULT_RATE_LIMIT
                app_id, key = accounts.create_app(db, parsed.name, parsed.monthly_budget or 0, rate)
                return {"id": app_id, "key": key}
            case "app", "set":
                admin.set_limits(db, app_id, parsed.monthly_budget, parsed.rate_limit)
                return [one for one in admin.list_apps(db) if one["id"] == app_id]
            case "app", _:
                return admin.list_apps(db)
            case "key", "list":
                return admin.list_keys(db, app_id)
            case "key", "revoke":
                return {"revoked": parsed.key_id, "app": accounts.revoke_key(db, parsed.key_id)}
            case "key", _:
                app_id = app_id or accounts.revoke_key(db, parsed.key_id)
                return dict(zip(("id", "key"), accounts.create_key(db, app_id), strict=True))
            case "pair", _:
                return {"code": accounts.issue(db, "pairing", accounts.Holder(app_id))}
        token = accounts.issue(db, "link", accounts.Holder())
        return {"url": f"{parsed.url.rstrip('/')}/sign-in/{token}"}


def _show(found: dict[str, Any] | list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print_json(found)
    elif isinstance(found, dict):
        for name, value in found.items():
            print(f"{name}: {value}")
    elif found:
        rows = [[_cell(name, value) for name, value in row.items()] for row in found]
        print_table([name.upper() for name in found[0]], rows)


def _cell(name: str, value: Any) -> str:
    if value is None:
        return "-"
    if name.endswith("_at"):
        return formatting.local_time(datetime.fromtimestamp(value, UTC).isoformat())
    return formatting.dollars(value) if name in ("monthly_budget", "spent") else str(value)
