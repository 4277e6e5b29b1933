"""Running one task from the command line, without the interactive interface."""

import argparse
import asyncio
import signal
import sys
from contextlib import ExitStack, nullcontext

from msgspec.structs import replace

from soba.cli.debug import show_tracebacks
from soba.cli.output import JsonOutput, PlainOutput
from soba.cli.style import AnsiStyle
from soba.cli.task_expansion import expand_task
from soba.cli.terminal_prompts import confirm, terminal_approver, terminal_questioner
from soba.config.loader import Config
from soba.core.command_text import CommandLineTask
from soba.core.errors import ConfigError
from soba.core.events import Notice
from soba.core.results import Result
from soba.core.run_inputs import RunInputs
from soba.core.text import escape_control_characters
from soba.session.attachments import load_images
from soba.session.local import LocalSession, open_local
from soba.session.options import SessionOptions
from soba.store import sessions
from soba.store.session_lookup import find_session
from soba.system.terminal_owner import offer_terminal

_EXIT_CODES = {"completed": 0, "failed": 1, "limit": 3, "stalled": 3, "cancelled": 130}


def run_once(config: Config, prompt: CommandLineTask, parsed: argparse.Namespace) -> int:
    """Run `prompt`, printing its progress and its answer, and return the exit code."""
    if parsed.debug:
        show_tracebacks(config)
    offer_terminal(nullcontext)
    with ExitStack() as stack:
        result = asyncio.run(_run(config, prompt, parsed, stack))
    if sys.stderr.isatty() and not parsed.json and _update_is_available(config):
        print("A newer Soba is available. To get it: soba update", file=sys.stderr)
    return _EXIT_CODES[result.status if result else "cancelled"]


def session_options(config: Config, parsed: argparse.Namespace, stack: ExitStack) -> SessionOptions:
    """Build a session's options from the run flags, finding the latest session for `-c`.

    With `--fork`, this saves the copy that the options then resume. An error that ends `stack`
    deletes the copy, if nothing has been added to it.
    """
    flags = parsed.system_prompt, parsed.append_system_prompt, parsed.builtin_tools
    app_options = {}
    if any(flag is not None for flag in flags):
        from soba.session.app_options import parse_app_options

        app_options = parse_app_options(*flags, None, None)
    if parsed.accept is not None or parsed.runtimes is not None or parsed.handoff:
        from soba.cli.matching import matching_options

        app_options |= matching_options(config, parsed)
    latest = parsed.latest and sessions.latest_session_id(config.session_folder, config.workspace)
    if (resume := latest or parsed.session) and parsed.fork:
        from soba.store.forks import deleted_on_failure, fork_session

        resume = fork_session(find_session(config.session_folder, resume))
        stack.enter_context(deleted_on_failure(config.session_folder, resume))
    return SessionOptions(
        resume=resume,
        plan=parsed.plan,
        added=parsed.add_dir,
        check=parsed.check,
        save=not parsed.no_session,
        record=not parsed.no_log,
        stream=not parsed.no_stream,
        **app_options,
    )


async def _run(
    config: Config, prompt: CommandLineTask, parsed: argparse.Namespace, stack: ExitStack
) -> Result | None:
    style = AnsiStyle(sys.stderr, parsed.no_color)
    has_check = bool(parsed.check or config.settings.check_command) and not parsed.plan
    inputs: RunInputs = parsed.run_inputs
    output = (
        JsonOutput()
        if parsed.json
        else PlainOutput(
            style,
            resumable=not parsed.no_session,
            has_check=has_check,
            has_schema=bool(inputs.output),
        )
    )
    images = load_images(parsed.image)
    options = replace(session_options(config, parsed, stack), approve=terminal_approver(style))
    can_ask = options.approve and not parsed.json
    if can_ask and not parsed.print:
        options = replace(options, ask_user=terminal_questioner(style))

    def say(*lines: str, colour: str = "dim") -> None:
        for line in lines:
            print(style(line, colour), file=sys.stderr, flush=True)

    task = asyncio.current_task()
    assert task
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGINT:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    try:
        async with open_local(config, options) as session:
            session.stop_jobs_with_each_run()
            if not parsed.json:
                setup = session.report_setup(only_in_repository=not sys.stderr.isatty())
                if summary := setup.summary():
                    say(summary)
            expanded = await expand_task(session, prompt)
            if inputs.output and expanded.review is not None:
                raise ConfigError("--output-schema does not go with /review. Drop one of the two.")
            if parsed.rewind is not None:  # only now, as a task that is refused must change nothing
                session.require_usable(images)
                say(*(await session.rewind(parsed.rewind)).report())
            if expanded.review is not None:
                review = await session.prepare_review(expanded.review)
                if review.message:
                    say(review.summary(), *review.diff.notes)
                result = await session.run_review(review, output.show)
            else:
                with session.commands.in_use(expanded.command):
                    result = await session.run(expanded.text, output.show, images, inputs=inputs)
                    while can_ask and await _offer_failover(session, result):
                        result = await session.run("Go on.", output.show, inputs=inputs)
            has_plan = bool(session.proposed_plan)
        if not parsed.json:  # a stream of events ends with `run_finished`
            for notice in session.take_notices():
                if isinstance(notice, Notice) and notice.level == "warning":
                    output.show(notice)
            if has_plan and options.save:
                say(f'To carry out this plan: soba -s {session.id} "Go ahead"')
        if session.unasked_questions:
            from soba.cli.denied_questions import denied_question_lines

            say(*denied_question_lines(session.unasked_questions), colour="yellow")
        return result
    except asyncio.CancelledError:
        return None


async def _offer_failover(session: LocalSession, result: Result) -> bool:
    """At a plan's limit, offer the next runtime, and say whether the user took it."""
    if not (result.error and result.error.code == "plan_limit"):
        return False
    if not (choice := await session.suggest_runtime()):
        return False
    name = escape_control_characters(f"{choice.runtime}/{choice.model or 'auto'}")
    if taken := await confirm(f"Go on with {name} ({choice.cost_class})?"):
        await session.switch(choice.runtime, choice.model)
    return taken


def _update_is_available(config: Config) -> bool:
    from soba.cli.update_check import update_is_available

    return update_is_available(config)
