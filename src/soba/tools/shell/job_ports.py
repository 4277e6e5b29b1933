"""Connecting a sandboxed job to the session's ports."""

from soba.tools.network.session_ports import RunningCommand, SessionPorts
from soba.tools.shell.job import Job


def watch_job_ports(job: Job, call_id: str, ports: SessionPorts) -> None:
    """Have `ports` serve a job that is about to start, and add its hints when the job ends."""
    command = RunningCommand(
        call_id,
        job.command,
        job=job.id,
        pid=lambda: job.process.pid if job.process else None,
        add_note=job.add_note,
    )

    def add_hints() -> None:
        if job.exit_code is not None:
            for hint in ports.hints(command, job.log.latest(), failed=job.exit_code != 0):
                job.add_note(hint)

    job.reach = ports.describe_reach()
    job.resources.enter_context(ports.watch(command))
    job.resources.callback(add_hints)
