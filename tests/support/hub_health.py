"""Reads a running hub's database as its pages do."""

import contextlib

from soba.hub import db_engines, health
from support.hub import until

NO_WAIT = {"Retry-After": "0"}
"""The headers of a failure that Soba retries at once."""


@contextlib.contextmanager
def database_of(hub):
    engine = db_engines.open_engine(hub.database or str(hub.home / ".soba/hub.db"))
    try:
        with engine.begin() as db:
            yield db
    finally:
        engine.dispose()


def recent_endings(app):
    with database_of(app.hub) as db:
        return health.recent_endings(db, app.id)


def endings(app, total):
    """Wait for `total` endings, and return their counts by `cause` or `cause@provider`."""
    until(lambda: sum(one.count for one in recent_endings(app)) >= total)
    return {f"{one.cause}@{one.provider}".rstrip("@"): one.count for one in recent_endings(app)}


def providers(hub):
    with database_of(hub) as db:
        return {one.id: one for one in health.provider_states(db)}


def provider_when(hub, state, reason="", name="house"):
    """Wait until a provider is in `state`, for a reason that holds this text."""

    def look():
        found = providers(hub).get(name)
        return found and found.state == state and reason in found.reason and found

    return until(look)


def complete(app, accept="hosted", route="chat/completions", **fields):
    body = {"messages": [{"role": "user", "content": "A secret prompt"}]}
    if route in ("responses", "embeddings"):
        body = {"input": "A secret prompt", "model": "scripted"}
    elif route == "messages":
        body |= {"max_tokens": 100, "model": "auto"}
    headers = {"Soba-Accept": accept, "Soba-User": "ann"}
    return app.http.post(f"/v1/{route}", json=body | fields, headers=headers)
