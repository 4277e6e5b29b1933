"""The jobs of one session."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from soba.core.errors import ToolError
from soba.core.events import Emit
from soba.core.messages import ToolEffect
from soba.core.protocols import ToolResult
from soba.core.secrets import Secrets
from soba.sandbox.backend import Sandbox
from soba.tools.shell.long_command import is_long
from soba.tools.shell.output import SpillFiles
from soba.tools.shell.process import CommandProcess

if TYPE_CHECKING:
    from soba.tools.shell.job import Job

_START_SECONDS = 0.2
"""How long a call waits, so that it can report a command that fails at once."""
_MAX_ENDED_IN_MEMORY = 4


class JobTable:
    """Numbers and starts a session's jobs, finds them, and stops them when it ends."""

    def __init__(
        self, temp: Callable[[], Path], secrets: Secrets, files: SpillFiles, emit: Emit
    ) -> None:
        self._temp = temp
        self._secrets = secrets
        self._files = files
        self._emit = emit
        self.started: dict[int, Job] = {}
        """Every job since the session was opened, by id, the oldest first."""
        self.last_id = 0
        """A resumed session starts from its earlier jobs' last, so that no id has two meanings."""
        self.has_tool = True
        """Whether the model has Soba's `jobs`. If not, it is told to delete a job's log."""
        self.end_with_run = False
        """Whether a run stops its jobs as it ends. Otherwise they last as long as the session."""
        self.on_change: Callable[[], None] = lambda: None
        """Called when a job has started or ended."""

    @property
    def running(self) -> list["Job"]:
        """The jobs that have started and not ended."""
        return [job for job in self.started.values() if not job.ended]

    def find(self, number: int) -> "Job":
        """The job with this id. Raises ToolError if there is none."""
        if job := self.started.get(number):
            return job
        if 0 < number < min(self.started, default=self.last_id + 1):
            raise ToolError(f"Job {number} is gone: it ended before this session was resumed.")
        running = ", ".join(str(job.id) for job in self.running) or "none"
        raise ToolError(f"There is no job {number}. Running: {running}.")

    def outcomes(self) -> dict[int, ToolEffect]:
        """How the jobs that count for a receipt have ended, by id."""
        return {job.id: outcome for job in self.started.values() if (outcome := job.outcome())}

    def create(self, command: str, sandbox: Sandbox | None) -> "Job":
        """Make a job, for the caller to pass to `start`."""
        from soba.tools.shell.job import Job
        from soba.tools.shell.job_log import JobLog

        log = JobLog(self._temp(), self._secrets, self._files)
        self.last_id += 1
        return Job(self.last_id, command, sandbox, log, self._emit)

    async def start(
        self,
        job: "Job",
        launch: Callable[[], Awaitable[CommandProcess]],
        restore: Callable[[], str],
        *,
        seconds: float,
        limit: int,
    ) -> ToolResult:
        """Start a job's process with `launch`, and return the call's result in `limit` bytes.

        The job is stopped after `seconds`. `restore` is called when it has ended.
        """
        try:
            process = await launch()
        except BaseException:
            await job.abandon()
            raise
        # A long command's input is its own text, and without the tool nothing can send any.
        if is_long(job.probe.script) or not self.has_tool:
            process.send_input(b"", close=True)
        job.supervise(process, seconds, restore, self._on_end)
        self.started[job.id] = job
        self.on_change()
        try:
            await job.wait(_START_SECONDS)
        except asyncio.CancelledError:  # the model will never learn its id
            job.stop("its call was cancelled", announce=False)
            await job.wait(None)
            raise
        job.announces_end = True
        return self._start_result(job, limit)

    async def stop_all(self, reason: str, after: int = 0) -> None:
        """Stop the running jobs whose ids are above `after`, and tell the user of each."""
        running = [job for job in self.running if job.id > after]
        for job in running:
            job.stop(reason, announce=True)
        for job in running:
            await job.wait(None)

    def _start_result(self, job: "Job", limit: int) -> ToolResult:
        log = f"Its log is {job.log.file.path}"
        if job.ended:
            heading = f"Job {job.id} ended at once. {log}\n"
            result = job.report(limit - len(os.fsencode(heading)), f"Job {job.id} {job.state}.")
            effect = job.outcome() or ToolEffect(command=job.command)
            effect = replace(effect, job=job.id, ended_jobs=(job.id,))
            text = heading + result.text
            return replace(result, text=text, is_error=job.exit_code != 0, effect=effect)
        advice = "Use `jobs` to read its output, wait for it or stop it."
        if not self.has_tool:
            advice = "To stop it, delete the log."
        text = f"Running in the background as job {job.id}. {log}\n"
        lifetime = "ends with" if self.end_with_run else "keeps running after"
        text += f"{job.reach} It {lifetime} your final answer. {advice}".lstrip()
        return ToolResult(text, effect=ToolEffect(command=job.command, background=True, job=job.id))

    def _on_end(self) -> None:
        ended = [job for job in self.started.values() if job.ended]
        for job in ended[:-_MAX_ENDED_IN_MEMORY]:
            job.log.free_memory()
        self.on_change()
