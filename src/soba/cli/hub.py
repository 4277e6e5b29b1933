"""`soba hub`: serve a hub, and manage its apps and keys."""

import argparse
import contextlib
import shlex
import sys
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from soba.cli.arguments import CommandParser
from soba.cli.output import print_json
from soba.cli.table import print_table
from soba.config.extras import require_extra
from soba.config.home import find_home
from soba.config.providers import env_value
from soba.core import formatting
from soba.core.errors import ConfigError

if TYPE_CHECKING:
    import sqlalchemy as sa

    from soba.hub.database import Database

DEFAULT_PORT = 8787
_DOLLAR_COLUMNS = ("monthly_budget", "spent", "user_budget", "reserved")
_UNUSED_VALUES = {
    "user_budget": None,
    "reserved": 0,
    "webhook": None,
    "webhook_pending": 0,
    "webhook_dropped": 0,
    "webhook_error": None,
}
"""A table leaves out one of these columns if every row has this value."""


# argparse puts these functions' names in its errors: "invalid amount value".
def amount(text: str) -> float:
    """Parse an argument as a number from 0 to a billion."""
    if not 0 <= (value := float(text)) <= 1e9:
        raise ValueError(text)
    return value


def budget(text: str) -> float | None:
    """Parse an argument as an amount, or as `none` for no limit."""
    return None if text.lower() == "none" else amount(text)


def count(text: str) -> int:
    """Parse an argument as a positive integer that fits in 32 bits."""
    if not 0 < (value := int(text)) < 2**31:
        raise ValueError(text)
    return value


def _parser() -> CommandParser:
    parser = CommandParser(
        prog="soba hub", description="The server through which apps reach machines."
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def add_command(
        subparsers: Any, name: str, summary: str, *positionals: str
    ) -> argparse.ArgumentParser:
        command: argparse.ArgumentParser = subparsers.add_parser(
            name, help=summary, description=f"{summary.capitalize()}."
        )
        for metavar in positionals:
            command.add_argument(metavar.lower(), metavar=metavar)
        command.add_argument(
            "--database",
            metavar="URL",
            help="a file, or postgresql://…; by default hub.db in Soba's home",
        )
        if name != "serve":
            command.add_argument("--json", action="store_true", help="print JSON")
        return command

    serve = add_command(commands, "serve", "run the hub").add_argument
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
    serve(
        "--slot-wait-seconds",
        type=amount,
        default=3600,
        metavar="N",
        help="how long a run waits for a busy machine; by default 3600",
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
    add_command(apps, "list", "list the apps")
    create_app = add_command(apps, "create", "create an app, and print its key once", "NAME")
    set_app = add_command(apps, "set", "change an app's limits or its webhook", "APP")
    for command in (create_app, set_app):
        command.add_argument(
            "--monthly-budget", type=amount, metavar="USD", help="for the hub's own providers"
        )
        command.add_argument(
            "--user-budget",
            type=budget,
            default=argparse.SUPPRESS,
            metavar="USD",
            help="the most that one user may spend of it in a month; `none` removes the limit",
        )
        command.add_argument("--rate-limit", type=count, metavar="N", help="requests a minute")
        command.add_argument(
            "--webhook",
            metavar="URL",
            help="where to post the app's webhooks; prints their secret; `none` removes it",
        )
    set_app.add_argument(
        "--rotate-webhook-secret",
        action="store_true",
        help="print a new secret; the old one also signs for a day",
    )
    keys = commands.add_parser("key", help="list, create, rotate and revoke keys").add_subparsers(
        dest="action", required=True
    )
    add_command(keys, "list", "list an app's keys", "APP")
    add_command(keys, "create", "give an app another key", "APP")
    add_command(keys, "rotate", "revoke a key, and print the one that replaces it", "KEY_ID")
    add_command(keys, "revoke", "revoke a key", "KEY_ID")
    pair = add_command(
        commands, "pair", "print a code for a machine that serves all of an app's users", "APP"
    )
    link = add_command(commands, "link", "print a sign-in link for the operator")
    for command in (pair, link):
        command.add_argument(
            "--url", help="the hub's address; by default where its SQLite file was last served"
        )
    add_command(commands, "move", "copy a stopped hub's file into an empty database").add_argument(
        "--to", metavar="URL", help="postgresql://…; by default SOBA_HUB_DATABASE"
    )
    return parser


def main(arguments: list[str]) -> int:
    """Run a `soba hub` subcommand, and return its exit code."""
    parsed = _parser().parse_args(arguments)
    require_extra(
        "hub", "alembic", "jinja2", "prometheus_client", "sqlalchemy", "starlette", "uvicorn"
    )
    from sqlalchemy.exc import OperationalError

    from soba.hub import db_copy, db_engines
    from soba.hub.database import Database, driver_message
    from soba.hub.errors import ApiError

    from_env = env_value("SOBA_HUB_DATABASE")
    if parsed.command == "move" and from_env and not db_engines.sqlite_path(from_env):
        parsed.to, from_env = parsed.to or from_env, None
    address = parsed.database or from_env or str(find_home().state / "hub.db")
    file = db_engines.sqlite_path(address)
    if parsed.command == "move" and (not (file and parsed.to) or db_engines.sqlite_path(parsed.to)):
        raise ConfigError("A hub moves from a SQLite --database --to a postgresql:// URL.")
    creates_database = (
        parsed.command in ("serve", "link") or getattr(parsed, "name", None) is not None
    )
    if file and not (creates_database or file.is_file()):
        raise ConfigError(f"There is no hub at {file}. Start one: soba hub serve")
    url_file = file and file.with_name(f"{file.name}.url")
    if parsed.command in ("link", "pair") and not parsed.url and url_file and url_file.is_file():
        parsed.url = url_file.read_text().strip()
    with contextlib.closing(Database(address)) as database:
        if parsed.command == "serve":
            from soba.cli.hub_serve import serve

            return serve(database, parsed, url_file)
        try:
            is_move = parsed.command == "move"
            found = (
                db_copy.copy_to_postgresql(database, parsed.to)
                if is_move
                else _run_admin_command(database, parsed)
            )
            _print_result(found, parsed.json)
        except OperationalError as error:
            raise ConfigError(f"The database failed: {driver_message(error)}.") from error
        except ApiError as error:
            raise ConfigError(str(error)) from error
    return 0


def _run_admin_command(
    database: "Database", parsed: argparse.Namespace
) -> dict[str, Any] | list[dict[str, Any]]:
    from soba.hub import accounts, admin, tickets

    with database.engine.begin() as db:
        app = accounts.find_app(db, parsed.app) if "app" in parsed else None
        app_id = app.id if app else ""
        match parsed.command, getattr(parsed, "action", None):
            case "app", "create":
                return _create_app(db, parsed)
            case "app", "set":
                admin.set_limits(db, app_id, parsed.monthly_budget, parsed.rate_limit)
                if "user_budget" in parsed:
                    admin.set_user_budget(db, app_id, parsed.user_budget)
                secret = _change_webhook(db, app_id, parsed)
                return [one | secret for one in _list_apps(db) if one["id"] == app_id]
            case "app", _:
                return _list_apps(db)
            case "key", "list":
                return admin.list_keys(db, app_id)
            case "key", "revoke":
                return {"revoked": parsed.key_id, "app": accounts.revoke_key(db, parsed.key_id)}
            case "key", _:
                app_id = app_id or accounts.revoke_key(db, parsed.key_id)
                return dict(zip(("id", "key"), accounts.create_key(db, app_id), strict=True))
            case "pair", _:
                return _issue_pairing_code(db, app_id, parsed.url)
        token = tickets.issue(db, "link", tickets.TicketOwner())
        url = parsed.url or f"http://127.0.0.1:{DEFAULT_PORT}"
        return {"url": f"{url.rstrip('/')}/sign-in/{token}"}


def _create_app(db: "sa.Connection", parsed: argparse.Namespace) -> dict[str, str]:
    from soba.hub import admin

    budgets = parsed.monthly_budget or 0, getattr(parsed, "user_budget", None)
    app = admin.create_app(db, parsed.name, *budgets, parsed.rate_limit)
    secret = _change_webhook(db, app.id, parsed)
    if app.name_is_taken:
        print(
            f"Warning: another app is also named {parsed.name}. "
            f"In commands, name this one by its id, {app.id}.",
            file=sys.stderr,
        )
    return {"id": app.id, "key": app.key, "key_id": app.key_id} | secret


def _issue_pairing_code(db: "sa.Connection", app_id: str, url: str | None) -> dict[str, str]:
    """Return a shared machine's code and, if the hub's address is known, the command to run."""
    from soba.hub import tickets

    code = tickets.issue(db, "pairing", tickets.TicketOwner(app_id))
    if not url:
        return {"code": code}
    return {"code": code, "command": shlex.join(["soba-worker", "connect", url.rstrip("/"), code])}


def _list_apps(db: "sa.Connection") -> list[dict[str, Any]]:
    from soba.hub import admin, webhook_settings

    return [app | webhook_settings.describe(db, app["id"]) for app in admin.list_apps(db)]


def _change_webhook(db: "sa.Connection", app_id: str, parsed: argparse.Namespace) -> dict[str, str]:
    """Apply the webhook's flags, and return the secret to print, if there is one."""
    from soba.hub import webhook_settings

    secret = None
    if parsed.webhook is not None and parsed.webhook.lower() == "none":
        webhook_settings.remove(db, app_id)
    elif parsed.webhook is not None:
        secret = webhook_settings.set_url(db, app_id, parsed.webhook.strip())
    if getattr(parsed, "rotate_webhook_secret", False):
        secret = webhook_settings.rotate_secret(db, app_id)
    return {"webhook_secret": secret} if secret else {}


def _print_result(found: dict[str, Any] | list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print_json(found)
    elif isinstance(found, dict):
        for name, value in found.items():
            print(f"{name}: {value}")
    elif found:
        secret = found[0].pop("webhook_secret", None)
        names = [name for name in found[0] if not _is_unused(name, found)]
        rows = [[_format_cell(name, row[name]) for name in names] for row in found]
        print_table([name.upper() for name in names], rows)
        if secret:
            print(f"\nwebhook_secret: {secret}")


def _is_unused(column: str, rows: list[dict[str, Any]]) -> bool:
    return column in _UNUSED_VALUES and all(row[column] == _UNUSED_VALUES[column] for row in rows)


def _format_cell(name: str, value: Any) -> str:
    if value is None:
        return "-"
    if name.endswith("_at"):
        return formatting.local_time(datetime.fromtimestamp(value, UTC).isoformat())
    return formatting.dollars(value) if name in _DOLLAR_COLUMNS else str(value)
