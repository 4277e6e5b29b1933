"""What the hub's endpoint adds, beside LiteLLM. `benchmarks/run` starts it.

Chat Completions is compared with LiteLLM's Python proxy, and Messages with its Rust gateway. Each
checks a key, in front of a model that answers at once. The hub has its default SQLite file, and
also counts the rate limit and charges the budget.
"""

import asyncio
import contextlib
import json
import multiprocessing
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from ratios import Row, report

from support import chat, messages
from support.hub import Hub, Party, until
from support.script import Turn
from support.servers import free_port

ROUNDS = 5
REQUESTS = 300
CLIENTS, SECONDS = 32, 4
ANSWER = "The real answer."
KEY = "sk-benchmark"
CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"
PYTHON, RUST = "LiteLLM's Python proxy", "LiteLLM's Rust gateway"
_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)
_RUST_HEADER = b"\r\nx-litellm-gateway: rust\r\n"
_BUNDLED_DATA = (
    *("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS"),
    *("BLOG_POSTS", "POLICY_TEMPLATES"),
)
"""What LiteLLM downloads, unless told to use its own copy."""


class Target(NamedTuple):
    """Where a request goes, and what it asks for."""

    port: int
    path: str
    key: str
    model: str
    by_rust: bool = False


async def message(reader: asyncio.StreamReader) -> bytes:
    head = await reader.readuntil(b"\r\n\r\n")
    return head + await reader.readexactly(int(found[1]) if (found := _LENGTH.search(head)) else 0)


def serve_model(listener: socket.socket) -> None:
    def response(document: dict[str, object]) -> bytes:
        body = json.dumps(document | {"model": "scripted"}).encode()
        head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
        return head % len(body) + body

    turn = Turn(ANSWER, input_tokens=10)
    whole = chat.whole(turn)
    whole["usage"]["total_tokens"], whole["choices"][0]["index"] = 20, 0
    frame = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "data": []}
    as_chat = response(frame | whole)
    as_message = response({"id": "msg_1", "role": "assistant"} | messages.whole(turn))

    async def attend(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(EOFError, OSError), contextlib.closing(writer):
            while request := await message(reader):
                writer.write(as_message if request.startswith(b"POST /v1/messages") else as_chat)

    async def serve() -> None:
        await (await asyncio.start_server(attend, sock=listener)).serve_forever()

    asyncio.run(serve())


async def ask(target: Target, count: int, seconds: float) -> list[float]:
    """Requests in turn on one connection. Each counts only with the model's real answer."""
    fields = {"model": target.model, "messages": [{"role": "user", "content": "Hello"}]}
    if target.path == MESSAGES:
        fields["max_tokens"] = 100
        credentials = f"x-api-key: {target.key}\r\nanthropic-version: 2023-06-01"
    else:
        credentials = f"Authorization: Bearer {target.key}"
    body = json.dumps(fields)
    request = (
        f"POST {target.path} HTTP/1.1\r\nHost: 127.0.0.1\r\n{credentials}\r\n"
        "Soba-Accept: local, hosted\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(body)}\r\n\r\n{body}"
    ).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", target.port)
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < count and (begun := time.perf_counter()) < deadline:
        writer.write(request)
        answer = await message(reader)
        times.append(time.perf_counter() - begun)
        assert ANSWER.encode() in answer, answer
        # The gateway silently hands to Python whatever it cannot serve.
        assert (_RUST_HEADER in answer.lower()) == target.by_rust, answer
    writer.close()
    return times


async def measure(targets: dict[tuple[str, str], Target]) -> int:
    latency, rate = defaultdict(list), defaultdict(list)
    for target in targets.values():
        await ask(target, 50, 60)
    for _ in range(ROUNDS):
        for name, target in targets.items():
            latency[name] += await ask(target, REQUESTS, 60)
        for server in ("hosted", PYTHON):
            begun, target = time.perf_counter(), targets[server, CHAT]
            done = await asyncio.gather(*(ask(target, 10**9, SECONDS) for _ in range(CLIENTS)))
            rate[server].append(sum(map(len, done)) / (time.perf_counter() - begun))

    def added(server: str, path: str) -> float:
        through, direct = (statistics.median(latency[one, path]) for one in (server, "direct"))
        return 1000 * (through - direct)

    python, rust = added(PYTHON, CHAT), added(RUST, MESSAGES)
    ours, theirs = (statistics.median(rate[server]) for server in ("hosted", PYTHON))
    return report(
        [
            Row("Chat Completions, hosted, ms added", added("hosted", CHAT), PYTHON, python, 0.2),
            Row(
                "Chat Completions, by a worker, ms added",
                added("worker", CHAT),
                PYTHON,
                python,
                0.3,
            ),
            Row("Messages, hosted, ms added", added("hosted", MESSAGES), RUST, rust, 2),
            Row("Chat Completions a second", ours, PYTHON, theirs, 3, at_least=True),
        ]
    )


def providers(url: str, **adapters: str) -> dict[str, object]:
    model = {"id": "scripted", "contextWindow": 200_000, "pricing": {"input": 1, "output": 1}}
    return {
        "customProviders": [
            {"id": name, "baseUrl": f"{url}/v1", "adapter": adapter, "models": [model]}
            for name, adapter in adapters.items()
        ]
    }


def is_ready(port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as probe:
        probe.sendall(b"GET /health/liveliness HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
        return probe.recv(1024).startswith(b"HTTP/1.1 200")
    return False


@contextlib.contextmanager
def litellm_server(program: str, home: Path, model: str, url: str, rust: bool) -> Iterator[int]:
    """Run LiteLLM in front of one model, and yield its port once it answers."""
    proxy, port = Party(home), free_port()
    proxy.variables = {f"LITELLM_LOCAL_{name}": "True" for name in _BUNDLED_DATA}
    proxy.variables["LITELLM_RUST_FIRST"] = str(rust).lower()
    own = {"model": model, "api_base": url, "api_key": "x"}
    settings = {
        "model_list": [{"model_name": "scripted", "litellm_params": own}],
        "general_settings": {"master_key": KEY},
    }
    (file := home / "config.yaml").write_text(json.dumps(settings))
    flags = ["--config", file, "--host", "127.0.0.1", "--port", str(port)]
    proxy.launch(program, *flags, stdout=subprocess.DEVNULL)
    try:
        until(lambda: is_ready(port) or proxy.process.poll() is not None)
        assert proxy.process.poll() is None, (home / "log").read_text()
        yield port
    finally:
        proxy.process.terminate()  # so that it stops its own children
        proxy.process.wait()


def main(litellm: str) -> int:
    path, nobody = f"{Path(sys.executable).parent}:{os.environ['PATH']}", "http://127.0.0.1:9"
    os.environ.clear()
    os.environ.update(PATH=path, HTTPS_PROXY=nobody)
    listener = socket.create_server(("127.0.0.1", 0))
    multiprocessing.Process(target=serve_model, args=(listener,), daemon=True).start()
    url = f"http://127.0.0.1:{(port := listener.getsockname()[1])}"
    with (
        tempfile.TemporaryDirectory() as home,
        Hub(Path(home, "hub")) as hub,
        Party(Path(home, "worker")) as worker,
        litellm_server(litellm, Path(home, "a"), "openai/scripted", f"{url}/v1", False) as python,
        litellm_server(litellm, Path(home, "b"), "anthropic/scripted", url, True) as rust,
    ):
        hub.configure(registry=providers(url, house="openai", claude="anthropic"))
        app = hub.start().app("Load", "--monthly-budget", 1000, "--rate-limit", 10**9)
        worker.configure(registry=providers(url, lab="openai"))
        worker.command("soba-worker", "pair", hub.url, app.link("default")["code"])
        worker.launch("soba-worker")
        until(lambda: app.machines("default")[0]["online"])
        targets = {
            ("direct", CHAT): Target(port, CHAT, "x", "scripted"),
            ("hosted", CHAT): Target(hub.port, CHAT, app.key, "house/scripted"),
            ("worker", CHAT): Target(hub.port, CHAT, app.key, "lab/scripted"),
            (PYTHON, CHAT): Target(python, CHAT, KEY, "scripted"),
            ("direct", MESSAGES): Target(port, MESSAGES, "x", "scripted"),
            ("hosted", MESSAGES): Target(hub.port, MESSAGES, app.key, "claude/scripted"),
            (RUST, MESSAGES): Target(rust, MESSAGES, KEY, "scripted", by_rust=True),
        }
        # A route that the gateway hands to Python must lack the header, or it proves nothing.
        asyncio.run(ask(Target(rust, CHAT, KEY, "scripted"), 1, 60))
        return asyncio.run(measure(targets))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
