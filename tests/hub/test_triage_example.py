"""The document-triage example, through a real hub and worker."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support import pdf
from support.hub import Party
from support.script import call

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("storage", ["sqlite"], indirect=True)]

EXAMPLE = Path(__file__).parents[2] / "examples/document_triage.py"
INVOICE = {"supplier": "Acme Paper", "total": 41.5, "action": "pay"}


def test_invoices_are_triaged_once_each(hub, machine, home, tmp_path):
    app, inbox = hub.app(), tmp_path / "inbox"
    inbox.mkdir()
    for name in ("März.pdf", "blurred.pdf"):
        (inbox / name).write_bytes(pdf.pdf(pdf.text("Acme Paper", "Total: 41.50")))
    model = machine.pair(app).server
    model.play(
        [call("read", path="März.pdf"), call("is_approved_supplier", name="Acme Paper")],
        call("write", path="März.md", content="Paper, 41.50.\n"),
        json.dumps(INVOICE),
    )
    model.otherwise = "I cannot read it."

    def run():
        env = Party(home).env | {"SOBA_HUB_URL": hub.url, "SOBA_HUB_KEY": app.key}
        command = [sys.executable, EXAMPLE, "ann", inbox]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    done = run()
    assert json.loads(done.stdout) == {"document": "März.pdf", **INVOICE}, done.stderr
    assert (inbox / "März.md").read_text() == "Paper, 41.50.\n"
    assert done.returncode == 1 and done.stderr.startswith("blurred.pdf: ")
    first, second = model.requests[:2]
    assert first["messages"][0]["content"].startswith("You sort a shop's paperwork.")
    assert set(model.wire.tool_names(first)) == {"read", "write", "is_approved_supplier"}
    assert "Total: 41.50" in model.wire.tool_results(second)[0]

    model.play(call("write", path="blurred.md", content="Legible.\n"), json.dumps(INVOICE))
    done = run()
    assert (done.returncode, json.loads(done.stdout)["document"]) == (0, "blurred.pdf")
