"""An app's prompt, tools, files, typed output and kept files together, under every runtime."""

import dataclasses
import json
import random

import pydantic
import pytest

import soba
from support import pdf
from support.command import defining
from support.every_runtime import agent as agent
from support.hub import Hub, Machine
from support.script import call

pytestmark = pytest.mark.slow


@dataclasses.dataclass
class Invoice:
    total: float


class InvoiceModel(pydantic.BaseModel):
    total: float


def read_write_and_answer(agent, folder, name, total):
    read, write = call("read", path="invoice.pdf"), call("write", path=name, content="Paid\n")
    answer = json.dumps({"total": total})
    if agent.runtime == "claude-code":
        read = call("Read", file_path=str(folder / "invoice.pdf"))
        write = call("Write", file_path=str(folder / name), content="Paid\n")
        answer = call("StructuredOutput", total=total)
    elif agent.runtime == "codex":
        write = agent.patch(f"*** Add File: {name}", "+Paid")
    agent.play(read, write, answer)


def triage_twice(agent, folder, run):
    """Run with a dataclass, and then in the same session with a model and a large file."""
    files, session = {"invoice.pdf": pdf.pdf(pdf.text("Total 42"))}, None
    for kind, name in ((Invoice, "summary.md"), (InvoiceModel, "second.md")):
        read_write_and_answer(agent, folder, name, 42)
        result = run(
            "Triage this invoice",
            system="You sort a shop's paperwork.",
            files=files,
            output=kind,
            builtin_tools=["read", "write"],
            keep_files=True,
            max_turns=8,
            session=session,
        )
        assert result.output == kind(total=42), result.error
        assert result.read_file(name) == b"Paid\n"
        # Claude Code sends the PDF itself.
        expected = "application/pdf" if agent.runtime == "claude-code" else "Total 42"
        assert expected in json.dumps(agent.server.last)
        files, session = files | {"scan.bin": random.randbytes(20 << 20)}, result.session_id


def test_in_process(agent, workspace):
    def run(prompt, **options):
        return soba.run(prompt, overrides={"runtime": agent.runtime}, **options)

    triage_twice(agent, workspace, run)


def test_through_a_hub(agent, tmp_path, home):
    with Hub(tmp_path / "hub") as hub, Machine(home) as machine:
        if agent.runtime == "lab":
            machine.configure(**defining(agent.server.provider()))
        app = hub.start().app()
        machine.pair(app, "--runtime", agent.runtime, "--monthly-budget", 5)

        def run(prompt, **options):
            return app.run(prompt, accept=["local", "own-key"], **options)

        triage_twice(agent, machine.folder, run)
