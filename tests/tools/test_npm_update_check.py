"""npm in the sandbox, whose cache is empty in each session."""

import pytest

from support.programs import need
from support.script import bash


@pytest.mark.slow
def test_running_a_script_asks_about_no_host(soba, workspace):
    need("npm")
    (workspace / "package.json").write_text('{"scripts": {"test": "sleep 1; echo passed"}}')
    (workspace / ".npmrc").write_text("registry=http://registry.invalid/")
    asked = []
    [result] = soba.use(bash("npm test"), approve=asked.append)
    assert "passed" in result and asked == []
