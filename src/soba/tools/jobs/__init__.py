"""The `jobs` tool, with which the model follows and controls its background commands."""

from collections.abc import Callable
from typing import Any

from soba.config.settings import Settings
from soba.core.protocols import ToolContext, ToolResult, ToolSpec
from soba.policy.permissions import Permissions
from soba.tools.shell.job_table import JobTable

_ID = {"type": "integer"}


class JobsTool:
    """The tool that lists jobs, reads their output, waits for them, sends input and stops them."""

    read_only = False
    short_spec = ToolSpec(
        "jobs",
        "Manage background commands.",
        {
            "type": "object",
            "properties": {
                "action": {"type": "string", "enum": ["list", "read", "wait", "stop"]},
                "id": _ID,
                "pattern": {"type": "string", "description": "To wait for"},
            },
            "required": ["action"],
        },
    )
    spec = ToolSpec(
        "jobs",
        "Manage background commands. read, wait and send return new output.",
        {
            "type": "object",
            "properties": {
                "action": {"type": "string", "enum": ["list", "read", "wait", "send", "stop"]},
                "id": _ID,
                "pattern": {"type": "string", "description": "Regex to wait for; default: exit"},
                "timeout": {"type": "number", "description": "Seconds"},
                "input": {"type": "string", "description": "Lines to send"},
                "eof": {"type": "boolean"},
            },
            "required": ["action"],
        },
    )

    def __init__(
        self,
        jobs: JobTable,
        permissions: Permissions,
        settings: Settings,
        restore_protected_paths: Callable[[], None],
    ) -> None:
        self._jobs = jobs
        self._permissions = permissions
        self._settings = settings
        self._restore_protected_paths = restore_protected_paths

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        """Do one action. A cancel ends the call, and leaves the job running."""
        from soba.tools.jobs.call import JobCall, list_jobs, parse_arguments, select_job

        args = parse_arguments(arguments)
        limit = min(self._settings.limits.command_output_bytes, context.max_bytes)
        if args.action == "list":
            return list_jobs(self._jobs, limit)
        call = JobCall(
            select_job(self._jobs, args.id), args, self._settings, limit, context.user_is_waiting
        )
        await call.check_pattern()
        if args.action == "send":
            from soba.tools.jobs.sending import send_input

            await send_input(
                call.job,
                args.input or "",
                bool(args.eof),
                self._permissions,
                context,
                before_sending=self._restore_protected_paths,
            )
        return await call.finish()
