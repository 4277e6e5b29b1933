"""`soba hub serve`: open the listening socket, handle signals, and run the hub."""

import argparse
import asyncio
import contextlib
import resource
import signal
import socket
import sys
from pathlib import Path

import sqlalchemy as sa

from soba.config.extras import require_extra
from soba.config.loader import Config, load
from soba.config.providers import env_value
from soba.core.errors import ConfigError
from soba.hub import accounts, admin, machine_leases, machines, server, tables, tickets
from soba.hub.database import Database
from soba.hub.state import Hub, HubOptions
from soba.system import tracing
from soba.system.process import signal_child

_LOCAL_APP_NAME = "local"


def serve(database: Database, parsed: argparse.Namespace, url_file: Path | None) -> int:
    """Run the hub until a signal stops it, and return the exit code.

    The hub's URL is written to `url_file`, where `soba hub link` finds it.
    """
    # From the home folder, so that no workspace's settings apply.
    config = load("~", parsed.config, apply_workspaces=False)
    nats = parsed.nats or env_value("SOBA_HUB_NATS")
    if nats:
        if not database.supports_replicas:
            raise ConfigError("Replicas share one database, so --nats needs a postgresql:// one.")
        require_extra("cluster", "nats")
    # Each worker and each stream is an open file, and the usual limit is 1,024.
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    if parsed.url and not parsed.url.startswith(("http://", "https://")):
        raise ConfigError("--url must start with https:// or http://.")
    family = socket.AF_INET6 if ":" in parsed.host else socket.AF_INET
    try:
        listener = socket.create_server((parsed.host, parsed.port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise ConfigError(
            f"Cannot listen on {parsed.host}, port {parsed.port}: {error}."
        ) from error
    # Inherited by each connection. Without it, every streamed chunk waits for the last one's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(parsed.host, parsed.host)
    local_url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    url = (parsed.url or local_url).rstrip("/")
    if url_file:
        url_file.write_text(f"{url}\n")
    options = HubOptions(
        url=url,
        retention_seconds=max(1, parsed.retention_days * 86_400),
        grace_seconds=parsed.grace_seconds,
        slot_wait_seconds=parsed.slot_wait_seconds,
        drain_seconds=parsed.drain_seconds,
    )
    if not tracing.start_exporting("soba-hub"):
        print(f"Warning: {tracing.MISSING_EXTRA}")
    with listener:
        asyncio.run(
            _run(
                Hub(database, config, options),
                listener,
                local_url if parsed.with_worker else None,
                nats,
            )
        )
    return 0


async def _run(
    hub: Hub, listener: socket.socket, worker_hub_url: str | None, nats: str | None
) -> None:
    def stop(number: int) -> None:
        if number == signal.SIGINT or hub.draining.is_set():
            hub.closing.set()
        hub.draining.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    worker: asyncio.subprocess.Process | None = None

    async def on_ready() -> None:
        nonlocal worker
        if token := await hub.db.run(_operator_sign_in_token):
            print(f"Sign in as the operator: {hub.options.url}/sign-in/{token}")
        if worker_hub_url:
            machine = await _pair_this_machine(hub, worker_hub_url)
            worker = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "soba.cli.worker", "--until-input-ends"),
                stdin=asyncio.subprocess.PIPE,
                start_new_session=True,
            )
            # Wait for the worker to connect: a run may start as soon as the URL is printed.
            while worker.returncode is None and not hub.draining.is_set():
                if await hub.db.run(machine_leases.live_connection, machine):
                    row = await hub.db.run(machines.find_owned, machine, None)
                    if not machines.describe(row).offers:
                        print("Warning: it has no model to offer yet. See: soba-worker --status")
                    break
                await asyncio.sleep(0.05)
        print(f"The hub is at {hub.options.url}", flush=True)

    try:
        async with contextlib.AsyncExitStack() as stack:
            if nats:
                from soba.hub.nats_bridge import nats_transport

                await stack.enter_async_context(nats_transport(hub.bus, nats))
            await server.serve(hub, listener, on_ready)
    finally:
        if worker:
            signal_child(worker, signal.SIGTERM)
            await worker.wait()


def _operator_sign_in_token(db: sa.Connection) -> str | None:
    """Issue a sign-in token for the operator, unless one is already signed in.

    The link is printed, and in the log of a hub in use it would be a spare credential.
    """
    if db.execute(tables.tickets.select().filter_by(kind="cookie", app_id=None)).first():
        return None
    return tickets.issue(db, "link", tickets.TicketOwner())


async def _pair_this_machine(hub: Hub, address: str) -> str:
    """Pair this machine for `--with-worker`, reusing an earlier grant, and return its id."""
    from msgspec.structs import replace

    from soba.worker import grants, pairing

    config: Config = hub.config
    for grant in grants.load_grants(config.home):
        known = await hub.db.run(machines.find_by_token, grant.token)
        if grant.shared and known:
            grants.save_grant(config.home, grant.id, replace(grant, hub=address))
            print(f"This machine is paired. For another key: soba hub key create {grant.app}")
            return grant.id

    def prepare(db: sa.Connection) -> tuple[str, str]:
        if app_id := db.scalar(sa.select(tables.apps.c.id).filter_by(name=_LOCAL_APP_NAME)):
            key = accounts.create_key(db, app_id)[1]
        else:
            app = admin.create_app(db, _LOCAL_APP_NAME)
            app_id, key = app.id, app.key
        return key, tickets.issue(db, "pairing", tickets.TicketOwner(app_id))

    key, code = await hub.db.run(prepare)
    wanted = grants.Grant(id="", hub=address, app="", token="", folder="")
    grant, _ = await asyncio.to_thread(pairing.pair, config.home, wanted, code, None)
    print(f"This machine serves the app `{_LOCAL_APP_NAME}` with its local models.")
    print(f"Each user of the app gets a folder in {grant.folder}")
    print(f"The app's key, shown once:\n  export SOBA_HUB_URL={hub.options.url} SOBA_HUB_KEY={key}")
    return grant.id
