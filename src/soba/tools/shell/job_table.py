"""The jobs of one session."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from soba.core.events import Emit
from soba.core.secrets import Secrets
from soba.tools.shell.launcher import Sandbox
from soba.tools.shell.output import SpillFiles

if TYPE_CHECKING:
    from soba.tools.shell.job import Job


class JobTable:
    """Numbers a session's jobs, and stops them when it ends."""

    def __init__(
        self, temp: Callable[[], Path], secrets: Secrets, files: SpillFiles, emit: Emit
    ) -> None:
        self._temp = temp
        self._secrets = secrets
        self._files = files
        self._emit = emit
        self._jobs: list[Job] = []

    @property
    def running(self) -> list["Job"]:
        """The jobs that have started and not ended."""
        return [job for job in self._jobs if job.task and not job.task.done()]

    def create(self, command: str, sandbox: Sandbox | None) -> "Job":
        """Make a job. The caller starts its process, then calls `supervise` or else `abandon`."""
        from soba.tools.shell.job import Job
        from soba.tools.shell.job_log import JobLog

        log = JobLog(self._temp(), self._secrets, self._files)
        self._jobs.append(job := Job(len(self._jobs) + 1, command, sandbox, log, self._emit))
        return job

    async def aclose(self) -> None:
        """Stop the running jobs."""
        tasks = [job.task for job in self._jobs if job.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
