"""The hub's database tables.

Times are Unix seconds. Secrets are stored only as hashes, except in `webhooks`.
"""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)

metadata = MetaData()

apps = Table(
    "apps",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("monthly_budget", Double, nullable=False),
    Column("rate_limit", Integer, nullable=False),
    Column("rate_minute", BigInteger, nullable=False),
    Column("rate_count", Integer, nullable=False),
    Column("created", Double, nullable=False),
    Column("user_budget", Double),
)

keys = Table(
    "keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("app_id", Text, nullable=False),
    Column("hash", Text, nullable=False, unique=True),
    Column("created", Double, nullable=False),
    Column("revoked", Double),
    Column("prefix", Text),
    Column("last_used", Double),
)

# Pairing codes, sign-in links and browsers' cookies. With no app, one is the operator's; a pairing
# code with no user is for a shared machine.
tickets = Table(
    "tickets",
    metadata,
    Column("hash", Text, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("app_id", Text),
    Column("user_id", Text),
    Column("key_id", Text),
    Column("expires", Double, nullable=False),
)

machines = Table(
    "machines",
    metadata,
    Column("id", Text, primary_key=True),
    Column("app_id", Text, nullable=False),
    Column("user_id", Text),
    Column("name", Text, nullable=False),
    Column("token_hash", Text, nullable=False, unique=True),
    Column("status", LargeBinary),
    Column("connection", Text),
    Column("online_until", Double, nullable=False),
    Column("last_seen", Double),
    Column("created", Double, nullable=False),
    # Whether it was the hub that closed its last connection.
    Column("dismissed", Boolean),
    Index("machines_by_user", "app_id", "user_id", "online_until"),
)

sessions = Table(
    "sessions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("app_id", Text, nullable=False),
    Column("user_id", Text, nullable=False),
    Column("machine_id", Text, nullable=False),
    Column("runtime", Text, nullable=False),
    Column("active_run", Text),
    Column("history", LargeBinary),
    Column("used", Double, nullable=False, index=True),
    # How often `history` was dropped because it quoted a run that the app erased.
    Column("erasures", Integer, nullable=False, server_default="0"),
)

# `machine_id` is empty for a hosted run, whose `lease` the replica that runs it keeps renewing.
runs = Table(
    "runs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("app_id", Text, nullable=False),
    Column("user_id", Text, nullable=False),
    Column("session_id", Text, nullable=False),
    Column("idempotency_key", Text),
    Column("request_hash", Text, nullable=False),
    Column("request", LargeBinary),
    Column("machine_id", Text, nullable=False),
    Column("runtime", Text, nullable=False),
    Column("model", Text),
    Column("cost_class", Text, nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("tried", Text, nullable=False),
    Column("dispatched", Boolean, nullable=False),
    Column("acted", Boolean, nullable=False),
    Column("cancelling", Boolean, nullable=False),
    Column("lease", Double, nullable=False),
    Column("received", Integer, nullable=False),
    Column("last_seq", Integer, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("status", Text),
    Column("result", LargeBinary),
    Column("created", Double, nullable=False),
    Column("finished", Double),
    Column("traceparent", Text),
    Column("priority", Text, nullable=False, server_default="interactive"),
    Column("wait_seconds", Double, nullable=False, server_default="0"),
    # When it was assigned to its present machine, and when that first answered a ping afterwards.
    Column("queued", Double),
    Column("admitted", Double),
    # While its machine is offline, when to look next at whether it must move or end.
    Column("check_after", Double, nullable=False, server_default="0"),
    # Whether the hub ended it, and its machine has yet to report what it did.
    Column("awaits_receipt", Boolean),
    # Previews up to this `seq` may have been shown and not stored. See preview_reservations.py.
    Column("reserved_seq", Integer),
    Column("reserved_by", Text),
    # The app's labels, as JSON. They are not in `request`, which is sent to the machine.
    Column("metadata", LargeBinary),
    Column("erased", Boolean),
    # The start of the prompt, for lists and searches. It is content, and goes with `request`.
    Column("title", Text),
    Index("runs_by_key", "app_id", "idempotency_key", unique=True),
    Index("runs_by_machine", "machine_id", "finished"),
    Index("runs_by_session", "session_id", "created"),
    Index("runs_by_user", "app_id", "user_id", "created"),
    Index("runs_by_app", "app_id", "created"),
    Index("runs_by_status", "app_id", "status", "created"),
    Index("runs_by_user_status", "app_id", "user_id", "status", "created"),
)
# Old runs stay for ever, without their content, and must not slow queries for the others.
_HAS_CONTENT = runs.c.request.is_not(None)
Index("runs_kept", runs.c.finished, sqlite_where=_HAS_CONTENT, postgresql_where=_HAS_CONTENT)
_UNFINISHED = runs.c.finished.is_(None)
Index("runs_open", runs.c.dispatched, sqlite_where=_UNFINISHED, postgresql_where=_UNFINISHED)
Index(
    "runs_open_by_app",
    *runs.c["app_id", "dispatched", "user_id"],
    sqlite_where=_UNFINISHED,
    postgresql_where=_UNFINISHED,
)
QUEUED = _UNFINISHED & ~runs.c.dispatched
"""The condition that a run has not been sent to its machine, and so has certainly not started."""

events = Table(
    "events",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("seq", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
    # Set if `data` merges several previews: the length and the time of each. See event_log.py.
    Column("parts", LargeBinary),
)

# A file has no `size` until it is whole, and no run until it is attached to one.
files = Table(
    "files",
    metadata,
    Column("id", Text, primary_key=True),
    Column("app_id", Text, nullable=False),
    Column("run_id", Text),
    Column("role", Text),
    Column("name", Text),
    Column("size", BigInteger),
    Column("created", Double, nullable=False),
    Index("files_by_run", "run_id", "created"),
)

file_chunks = Table(
    "file_chunks",
    metadata,
    Column("file_id", Text, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

# What a run waits for: a tool's result from the app, or an answer from the machine's owner.
waits = Table(
    "waits",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("seq", Integer, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("call_id", Text, nullable=False),
    Column("reply", LargeBinary),
)

# The hub signs with the secrets, so it cannot store only their hashes.
webhooks = Table(
    "webhooks",
    metadata,
    Column("app_id", Text, primary_key=True),
    Column("url", Text, nullable=False),
    Column("secret", Text, nullable=False),
    Column("old_secret", Text),
    Column("old_secret_until", Double),
    # Whether the address has answered 410.
    Column("gone", Boolean, nullable=False),
    Column("paused_until", Double, nullable=False),
    # The latest failure, and how many deliveries were given up.
    Column("error", Text),
    Column("dropped", BigInteger, nullable=False),
)

# Webhooks that the app has yet to accept. One that a replica is sending has a `claim`.
webhook_deliveries = Table(
    "webhook_deliveries",
    metadata,
    Column("id", Text, primary_key=True),
    Column("app_id", Text, nullable=False),
    Column("user_id", Text),
    Column("body", LargeBinary, nullable=False),
    Column("failures", Integer, nullable=False),
    Column("claim", Text),
    Column("due", Double, nullable=False),
    Column("created", Double, nullable=False),
    Index("webhook_deliveries_by_due", "app_id", "due"),
    Index("webhook_deliveries_by_age", "app_id", "created"),
)

spending = Table(
    "spending",
    metadata,
    Column("app_id", Text, primary_key=True),
    Column("month", Text, primary_key=True),
    Column("cost_class", Text, primary_key=True),
    Column("dollars", Double, nullable=False),
    Column("requests", BigInteger, nullable=False),
)

# What each user has spent on the hub's own providers. It is also part of the app's `spending`.
user_spending = Table(
    "user_spending",
    metadata,
    Column("app_id", Text, primary_key=True),
    Column("month", Text, primary_key=True),
    Column("user_id", Text, primary_key=True),
    Column("dollars", Double, nullable=False),
)

# The requests in `spending`, by user, day and model. An unknown model is empty. The last three
# columns count requests.
daily_usage = Table(
    "daily_usage",
    metadata,
    Column("app_id", Text, primary_key=True),
    Column("user_id", Text, primary_key=True),
    Column("day", Text, primary_key=True),
    Column("cost_class", Text, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("dollars", Double, nullable=False),
    Column("requests", BigInteger, nullable=False),
    Column("input_tokens", BigInteger, nullable=False),
    Column("output_tokens", BigInteger, nullable=False),
    Column("cached_tokens", BigInteger, nullable=False),
    Column("cache_write_tokens", BigInteger, nullable=False),
    Column("reasoning_tokens", BigInteger, nullable=False),
    Column("without_cost", BigInteger, nullable=False),
    Column("without_tokens", BigInteger, nullable=False),
    Column("estimated", BigInteger, nullable=False),
    Index("daily_usage_by_day", "app_id", "day"),
)

# The last day's completions on machines, so that a write that is repeated counts once.
counted_completions = Table(
    "counted_completions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("created", Double, nullable=False, index=True),
)

# Dollars set aside for hosted requests in flight. One whose `lease` runs out is `charged` in full.
reservations = Table(
    "reservations",
    metadata,
    Column("id", Text, primary_key=True),
    Column("app_id", Text, nullable=False, index=True),
    Column("user_id", Text, nullable=False),
    Column("month", Text, nullable=False),
    Column("dollars", Double, nullable=False),
    Column("lease", Double, nullable=False),
    Column("charged", Boolean, nullable=False),
    Column("day", Text),
    Column("model", Text),
)

# How many of an app's runs and requests ended for each cause, by the hour. See ending_causes.py.
endings = Table(
    "endings",
    metadata,
    Column("app_id", Text, primary_key=True),
    Column("hour", Integer, primary_key=True),
    Column("cause", Text, primary_key=True),
    Column("provider", Text, primary_key=True),
    Column("total", BigInteger, nullable=False),
    Column("last_at", Double, nullable=False),
)

# The hub's own providers, as any replica last saw them. See provider_records.py.
providers = Table(
    "providers",
    metadata,
    Column("id", Text, primary_key=True),
    Column("probe", Text, nullable=False),
    Column("reason", Text, nullable=False),
    Column("fix", Text, nullable=False),
    Column("request", Text, nullable=False),
    Column("request_at", Double, nullable=False),
    Column("since", Double, nullable=False),
)
