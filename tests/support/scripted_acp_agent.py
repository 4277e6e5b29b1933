"""An ACP agent whose answer to a prompt is the Python code in its first argument."""

import json
import os
import sys


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def update(kind, /, **fields):
    send(
        method="session/update",
        params={"sessionId": "s", "update": {"sessionUpdate": kind, **fields}},
    )


def say(text):
    update("agent_message_chunk", content={"type": "text", "text": text})


def ask(options=("allow_always", "allow_once", "reject_once"), **call):
    """Request permission for a call, and return the option that was chosen."""
    offered = [{"optionId": kind, "name": kind, "kind": kind} for kind in options]
    params = {"sessionId": "s", "toolCall": {"toolCallId": "c", **call}, "options": offered}
    send(id="q", method="session/request_permission", params=params)
    while (reply := json.loads(input())).get("id") != "q":
        pass
    update("tool_call_update", toolCallId="c", status="failed")
    return reply["result"]["outcome"].get("optionId", "cancelled")


for line in sys.stdin:
    request, result = json.loads(line), {"protocolVersion": 1, "sessionId": "s"}
    if request.get("method") == "session/prompt":
        prompt, result = request["params"]["prompt"][0]["text"], {"stopReason": "end_turn"}
        exec(sys.argv[1], globals() | {"os": os})
    if "id" in request:
        send(id=request["id"], result=result)
