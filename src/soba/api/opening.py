"""`open_session`, which turns an app's keywords into a session here or through a hub."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from soba.api.callbacks import Approve, make_approver
from soba.api.session import Session
from soba.config.loader import StrPath, load
from soba.config.providers import env_value
from soba.config.validation import validate_check
from soba.core.errors import ConfigError
from soba.core.models import CostClass
from soba.core.offers import Need, RuntimeRequirements
from soba.core.run_inputs import RunInputs
from soba.engine.app_tools import Tool, adapt_app_tool
from soba.session.app_options import parse_app_options
from soba.session.local import open_local
from soba.session.options import HookFunction, SessionOptions
from soba.session.run_keywords import with_run_keywords
from soba.session.stand_in import StandIn, find_stand_in

Hooks = Mapping[str, HookFunction | Sequence[HookFunction]]


class SessionKeywords(TypedDict, total=False):
    """The keywords of `open_session`, which the single-run shortcuts pass on to it."""

    workspace: StrPath
    config_path: StrPath | None
    overrides: Mapping[str, Any] | None
    tools: Iterable[Tool | Callable[..., Any]]
    approve: Approve | None
    hooks: Hooks | None
    session: str | None
    add_dirs: Iterable[StrPath]
    save: bool
    accept: Sequence[CostClass] | None
    runtimes: Sequence[str] | None
    model: str | StandIn | None
    needs: Sequence[Need]
    max_cost: float | None
    handoff: bool
    check: str | None
    system: str | None
    instructions: str | None
    builtin_tools: Sequence[str] | None
    max_turns: int | None
    messages: Sequence[Mapping[str, str]] | None
    output: Any
    keep_files: bool
    metadata: Mapping[str, str] | None
    hub: str | Literal[False] | None
    key: str | None
    user: str | None
    wait_seconds: float
    priority: Literal["interactive", "batch"]


@contextlib.asynccontextmanager
async def open_session(
    workspace: StrPath = ".",
    *,
    config_path: StrPath | None = None,
    overrides: Mapping[str, Any] | None = None,
    tools: Iterable[Tool | Callable[..., Any]] = (),
    approve: Approve | None = None,
    hooks: Hooks | None = None,
    session: str | None = None,
    add_dirs: Iterable[StrPath] = (),
    save: bool = True,
    accept: Sequence[CostClass] | None = None,
    runtimes: Sequence[str] | None = None,
    model: str | StandIn | None = None,
    needs: Sequence[Need] = (),
    max_cost: float | None = None,
    handoff: bool = False,
    check: str | None = None,
    system: str | None = None,
    instructions: str | None = None,
    builtin_tools: Sequence[str] | None = None,
    max_turns: int | None = None,
    messages: Sequence[Mapping[str, str]] | None = None,
    output: Any = None,
    keep_files: bool = False,
    metadata: Mapping[str, str] | None = None,
    hub: str | Literal[False] | None = None,
    key: str | None = None,
    user: str | None = None,
    wait_seconds: float = 0,
    priority: Literal["interactive", "batch"] = "interactive",
) -> AsyncIterator[Session]:
    """Open a session for an `async with` block, or raise a SobaError.

    Args:
        workspace: The folder to work in.
        config_path: A configuration file with the user's authority.
        overrides: Settings keyed as in the file, with the authority of flags.
        tools: The app's own tools: typed functions, or `Tool` objects.
        approve: Answers each approval request with True, False or a `Decision`. Without it, every
            request is denied.
        hooks: For each event, such as `PreToolUse`, a function or a list of them. Each gets the
            input of a hook's script as a dict, and returns None or a script's JSON answer.
        session: The id of a saved session to resume.
        add_dirs: More folders that tools may read and write.
        save: Whether to keep the runs' records and the session's log, which resuming needs.
        accept: The cost classes that may serve, best first. With this or `runtimes`, the runtime is
            matched against what the machine offers; with neither, it is the configured one.
        runtimes: The runtimes that may serve, best first.
        model: The model, which is never swapped for another, or a `testing.ScriptedModel`.
        needs: What the runtime must have, of `files`, `shell` and `vision`.
        max_cost: The limit on each run's cost, in US dollars.
        handoff: Whether the session may move to another accepted runtime: at a plan's limit, when
            one cannot pass `check`, or, through a hub, when its machine is off.
        check: The command that defines success. Soba runs it when the model answers, sends a
            failure back to the model, and reports the verdict as `Result.verified`.
        system: The system prompt, in place of Soba's own.
        instructions: Text to add to the system prompt.
        builtin_tools: The names of Soba's own tools to offer, if not all.
        max_turns: The limit on each run's turns. Through a hub, it can only lower the owner's.
        messages: An earlier conversation to begin with, each a `role` and its `content`.
        output: The type or JSON Schema of each run's `Result.output`.
        keep_files: Whether `Result.read_file` can give the files that a run changed.
        metadata: The app's own labels for each run.
        hub: A hub's URL, by default SOBA_HUB_URL. The run is then served there, and only `tools`,
            `session` and the keywords from `accept` onwards apply. False forces a local run.
        key: The app's key on the hub, by default SOBA_HUB_KEY.
        user: The hub user whose machines serve the run.
        wait_seconds: How long a hub's run may wait for a machine that is offline, up to 7 days.
        priority: With `batch`, a hub's run yields its machine to interactive runs and completions.
    """
    if isinstance(add_dirs, str):
        raise ConfigError("`add_dirs` must be a list of folders, not one string.")
    validate_check(check)
    defaults = with_run_keywords(RunInputs(keep_files=keep_files), None, output, metadata)
    app_options = parse_app_options(
        system, instructions, builtin_tools, max_turns, messages, session
    )
    app_tools = [adapt_app_tool(tool) for tool in tools]
    hook_functions = {}
    if hooks not in (None, {}):
        from soba.session.hooks.handlers import validate_functions

        hook_functions = validate_functions(hooks)
    stand_in, hub_url = find_stand_in(model), find_hub_url(hub)
    if isinstance(model, StandIn):
        model = None
    # A test needs no SOBA_HUB_URL, even if the app relies on it.
    needs_hub = key is not None or user is not None or wait_seconds or priority != "interactive"
    if hub_url or (stand_in and needs_hub and hub is not False):
        if hook_functions:
            raise ConfigError(
                "A run through a hub happens elsewhere, and has no hooks. Drop `hooks`."
            )
        from soba.client.session import open_remote
        from soba.routing.requests import parse_run_request

        if config_path or overrides or approve or add_dirs or not save or str(workspace) != ".":
            raise ConfigError(
                "Through a hub, folders, settings and approvals are the machine owner's. Drop "
                "`workspace`, `config_path`, `overrides`, `approve`, `add_dirs` and `save`."
            )
        request = parse_run_request(
            user=user,
            accept=accept,
            runtimes=runtimes,
            model=model,
            needs=needs,
            tools=[tool.spec for tool in app_tools],
            max_cost=max_cost,
            session=session,
            handoff=handoff,
            check=check,
            wait_seconds=wait_seconds or None,  # a 0.0 would be sent, and an older hub refuse it
            priority=priority,
            **app_options,
        )
        async with (
            stand_in._open_remote(request, app_tools)
            if stand_in
            else open_remote(hub_url or "", key or env_value("SOBA_HUB_KEY"), request, app_tools)
        ) as remote:
            yield Session(remote, defaults)
        return

    if key is not None or user is not None:
        raise ConfigError("`key` and `user` are for a hub. Give `hub`, or set SOBA_HUB_URL.")
    if wait_seconds or priority != "interactive":
        raise ConfigError(
            "`wait_seconds` and `priority` are for a hub's queue. Give `hub`, or set SOBA_HUB_URL."
        )
    should_match = accept is not None or runtimes is not None
    explicit = {"model": None if should_match else model, "maxCost": max_cost}
    settings = {**(overrides or {}), **{key: v for key, v in explicit.items() if v is not None}}
    config = (stand_in._load_config if stand_in else load)(workspace, config_path, settings)
    requirements = None
    if should_match or needs or handoff:
        from soba.routing.requests import parse_requirements

        requirements = parse_requirements(
            accept=accept,
            runtimes=runtimes,
            model=model,
            needs=needs,
            app_tools=bool(app_tools),
            max_cost=config.settings.max_cost,
        )
    options = SessionOptions(
        tools=app_tools,
        hook_functions=hook_functions,
        approve=make_approver(approve) if approve else None,
        resume=session,
        added=list(add_dirs),
        check=check,
        save=save,
        record=save,
        requirements=requirements if should_match else None,
        fallback=requirements or RuntimeRequirements(),
        handoff=handoff,
        **app_options,
    )
    async with (stand_in._open_local if stand_in else open_local)(config, options) as local:
        opened = Session(local, defaults)
        try:
            yield opened
        finally:
            await opened._close_forks()


def find_hub_url(hub: str | Literal[False] | None) -> str | None:
    """The address of the hub that the `hub` keyword means, or None for a local run."""
    return None if hub is False else hub or env_value("SOBA_HUB_URL")
