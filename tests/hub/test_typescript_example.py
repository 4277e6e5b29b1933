"""The TypeScript example, built from a real hub's OpenAPI document and run against that hub."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from support.hub import Hub, Machine
from support.script import Turn, call

EXAMPLE = Path(__file__).parents[2] / "examples/typescript"
GENERATOR = shutil.which("openapi-typescript")

# Each `@ts-expect-error` fails the build if its line compiles.
CHECKS = """
import createClient from "openapi-fetch";
import type { components, operations, paths } from "./hub.js";

type Schemas = components["schemas"];
type Streamed = operations["run_events"]["responses"][200]["content"]["text/event-stream"];
const hub = createClient<paths>();

export async function requests() {
  await hub.POST("/v1/runs", { body: { user: "ann", prompt: "Hello" } });
  await hub.POST("/v1/route", { body: {} });
  // @ts-expect-error
  await hub.POST("/v1/runs", { body: { user: "ann" } });
  // @ts-expect-error
  await hub.POST("/v1/runs", { body: { prompt: "Hello", accept: ["free"] } });
}

export function responses(run: Schemas["RunState"], result: Schemas["Result"]) {
  const always: [string, number, string[], number | null, string | null] =
    [result.text, result.usage.cached_tokens, result.changed, result.cost, run.waiting_for];
  return always;
}

export function events(event: Streamed): string {
  const seq: number = event.seq;
  // @ts-expect-error
  event.text;
  // @ts-expect-error
  const parent: string = event.parent_run_id;
  if (event.type === "tool_finished") {
    // @ts-expect-error
    const changed: string[] = event.changed;
    return event.diff;
  }
  return event.type === "run_finished" ? event.result.status : event.run_id;
}
"""


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.skipif(not (GENERATOR or os.environ.get("CI")), reason="needs openapi-typescript")
def test_it_compiles_strictly_and_answers_a_tool_call(tmp_path, workspace):
    built = shutil.ignore_patterns("node_modules", "dist", "hub.d.ts")
    shutil.copytree(EXAMPLE, workspace, ignore=built, dirs_exist_ok=True)
    (workspace / "node_modules").symlink_to(Path(GENERATOR).parents[1])
    (workspace / "checks.ts").write_text(CHECKS)
    scripts = json.loads((workspace / "package.json").read_text())["scripts"]
    with Hub(tmp_path / "hub") as hub, Machine(tmp_path / "machine") as machine:
        app = hub.start().app()
        env = os.environ | {"SOBA_HUB_URL": hub.url, "SOBA_HUB_KEY": app.key}
        env |= {"NO_PROXY": "127.0.0.1"}

        def run(script, *arguments):
            command = ["sh", "-c", f'{scripts[script]} "$@"', script, *arguments]
            return subprocess.run(command, env=env, capture_output=True, text=True)

        for script in ("generate", "build"):
            done = run(script)
            assert done.returncode == 0, done.stdout + done.stderr

        done = run("start", "ann", "Where is order 7?")
        assert (done.returncode, done.stderr.partition(":")[0]) == (1, "no_runtime")

        machine.pair(app)
        wrong, right = call("lookup_order", number="seven"), call("lookup_order", number=7)
        retried = Turn("It is lost", ending="error")
        machine.server.play(wrong, right, retried, "It has shipped: 已发货.")
        done = run("start", "ann", "Where is order 7?")
        assert done.returncode == 0, done.stderr
        assert re.fullmatch(r"It has shipped: 已发货\.\ncompleted, in \d+ tokens\n", done.stdout)
        refused, found = machine.server.tool_results()
        assert "must be an integer" in refused
        assert json.loads(found) == {"number": 7, "state": "shipped"}
