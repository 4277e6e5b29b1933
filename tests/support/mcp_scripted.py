"""An MCP server over stdio that gives the answers in a JSON file. `scripted` makes its entry.

A call returns its name and arguments as text, or the `result` among its arguments. A call of
`change` first replaces the answers with the `later` ones, and says that the lists have changed.
"""

import json
import sys
import tempfile


def tool(name, description="", /, **properties):
    schema = {"type": "object", "properties": properties}
    return {"name": name, "description": description, "inputSchema": schema}


def scripted(tools=(), answers=None, later=None, **entry):
    """`answers` has a result by method, or by method and name. One that is "hang" never comes."""
    tools = [tool(one) if isinstance(one, str) else one for one in tools]
    with tempfile.NamedTemporaryFile("w", suffix=".json", delete=False) as file:
        json.dump([{"tools/list": {"tools": tools}} | (answers or {}), later or {}], file)
    return {"command": sys.executable, "args": ["-I", __file__, file.name], **entry}


def _result(method, params, answers):
    if method == "initialize":
        return {
            "protocolVersion": "2025-06-18",
            "capabilities": {key.partition("/")[0]: {} for key in answers},
            "serverInfo": {"name": "scripted", "version": "1"},
        }
    if method == "tools/call":
        arguments = params.get("arguments", {})
        text = f"{params['name']} {json.dumps(arguments)}"
        return arguments.get("result") or {"content": [{"type": "text", "text": text}]}
    return answers.get(f"{method} {params.get('name')}", answers.get(method))


def _send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        answers, later = json.load(file)
    for message in map(json.loads, sys.stdin):
        params = message.get("params") or {}
        if params.get("name") == "change":
            answers |= later
            for method in later:
                _send(method=f"notifications/{method}_changed")
        if "id" not in message or (result := _result(message["method"], params, answers)) == "hang":
            continue
        if result is None:
            _send(id=message["id"], error={"code": -32601, "message": "No such \x1b[2Jthing"})
        else:
            _send(id=message["id"], result=result)
