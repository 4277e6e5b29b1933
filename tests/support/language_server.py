"""A language server for tests, run as a program. Each `BAD<word>` in a file is an error.

Its argument says how it behaves. It needs only the standard library.
"""

import json
import os
import re
import socket
import subprocess
import sys
import time

MODE = sys.argv[1]
PULLS = not MODE.startswith("push")
documents, replies = {}, {}


def send(**message):
    body = json.dumps({"jsonrpc": "2.0", **message}).encode()
    sys.stdout.buffer.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
    sys.stdout.buffer.flush()


def diagnostic(message, line=0, character=0, severity=1):
    start = {"line": line, "character": character}
    return {"range": {"start": start, "end": start}, "message": message, "severity": severity}


def surroundings():
    """What the server can reach, which it reports as an error."""
    found = {"key": "LAB_KEY" in os.environ, "path": os.getcwd() in os.environ["PATH"]}
    for name, attempt in {
        "write": lambda: open("planted", "w").close(),
        "secret": lambda: open(os.path.expanduser("~/.ssh/id")).close(),
        "private": lambda: open(".env").close(),
        "network": lambda: socket.create_connection(("127.0.0.1", int(sys.argv[2])), 5).close(),
    }.items():
        try:
            attempt()
            found[name] = True
        except OSError:
            found[name] = False
    return "reaches: " + (" ".join(name for name in found if found[name]) or "nothing")


def diagnostics(uri):
    found = []
    for number, line in enumerate(re.split(r"\r\n|\r|\n", documents[uri])):
        for match in re.finditer(r"(BAD|WARN)\w*", line):
            units = len(line[: match.start()].encode("utf-16-le")) // 2
            found.append(diagnostic(f"{match[0]} is wrong", number, units, 1 + (match[1] != "BAD")))
    if found and MODE == "explore":
        return [diagnostic(surroundings())]
    if found and MODE == "ask":
        return [diagnostic(json.dumps([replies[name] for name in sorted(replies)]))]
    if found and MODE == "verbose":
        return [diagnostic(f"\x1b[31m{n}\n" + "word " * 2000, n) for n in range(300)]
    return found


def publish(uri, version, items):
    params = {"uri": uri.replace("a.x", "%61.x"), "diagnostics": items}
    if MODE != "push-unversioned":
        params["version"] = version
    send(method="textDocument/publishDiagnostics", params=params)


def on_text(uri, version, text):
    is_first, documents[uri] = not documents, text
    if MODE == "push-cold" and is_first:  # its first list is empty, and the real one never comes
        publish(uri, version, [])
    elif MODE == "push-progress":
        send(method="$/progress", params={"token": 1, "value": {"kind": "begin"}})
        publish(uri, version, [])
        time.sleep(0.25)
        publish(uri, version, diagnostics(uri))
        send(method="$/progress", params={"token": 1, "value": {"kind": "end"}})
    elif not PULLS and MODE != "push-silent":
        publish(uri, version, diagnostics(uri))
        if MODE == "push":
            publish(uri, version - 1, [diagnostic("stale")])


def on_pull(number, uri):
    if "CRASH" in documents[uri]:
        sys.exit("it panicked")
    if MODE == "slow":
        time.sleep(0.4)
    if MODE == "refuse":
        send(id=number, error={"code": -32603, "message": "no project"})
    elif MODE == "malformed":
        send(id=number, result={"items": [{"range": None}]})
    elif MODE == "ask" and number % 2:
        send(id=number, error={"code": -32802, "message": "ask again"})
    else:
        send(id=number, result={"kind": "full", "items": diagnostics(uri)})


def on_initialize(number):
    if MODE == "ask":
        print("Starting up...", flush=True)
        send(id="a", method="workspace/configuration", params={"items": [{}, {}]})
        send(id="b", method="client/registerCapability", params={"registrations": []})
        send(id="c", method="workspace/applyEdit", params={"edit": {}})
        send(id="d", method="made/up")
    if MODE == "linger":
        sleep = [sys.executable, "-c", "import time; time.sleep(100)", *sys.argv[2:]]
        subprocess.Popen(sleep, start_new_session=True)
    while MODE == "flood":
        send(method="window/logMessage", params={"type": 4, "message": "x" * 100})
        print("x" * 100, file=sys.stderr)
    while MODE == "garbage":
        print("y")
    if MODE == "huge":
        print("Content-Length: 99999999999\r\n\r\n", flush=True)
    if MODE == "exit":
        sys.exit("no licence")
    if MODE in ("hang", "huge"):
        time.sleep(100)
    send(id=number, result={"capabilities": {"diagnosticProvider": {}} if PULLS else {}})


while header := sys.stdin.buffer.readline():
    sys.stdin.buffer.readline()
    message = json.loads(sys.stdin.buffer.read(int(header.split(b":")[1])))
    params = message.get("params") or {}
    document = params.get("textDocument")
    match message.get("method"):
        case None:
            replies[message["id"]] = message.get("error", {}).get("code") or message["result"]
        case "initialize":
            on_initialize(message["id"])
        case "textDocument/didOpen":
            on_text(document["uri"], document["version"], document["text"])
        case "textDocument/didChange":
            on_text(document["uri"], document["version"], params["contentChanges"][0]["text"])
        case "textDocument/diagnostic":
            on_pull(message["id"], document["uri"])
if MODE == "linger":
    time.sleep(100)
