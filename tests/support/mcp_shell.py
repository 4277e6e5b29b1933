"""An MCP server whose tools run a shell command. Run as a script, it speaks over stdio.

Each result ends with the number of calls that this process has served, which shows a restart.
"""

import json
import subprocess
import sys
from pathlib import Path

SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}}
TOOLS = [
    {"name": "sh", "inputSchema": SCHEMA},
    {"name": "look", "inputSchema": SCHEMA, "annotations": {"readOnlyHint": True}},
]


def serve():
    calls = 0
    for message in map(json.loads, sys.stdin):
        if message["method"] == "initialize":
            result = {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "shell", "version": "1"},
            }
        elif message["method"] == "tools/list":
            result = {"tools": TOOLS}
        elif message["method"] == "tools/call":
            calls += 1
            output = subprocess.getoutput(message["params"]["arguments"]["command"])
            result = {"content": [{"type": "text", "text": f"{output}\ncall {calls}".lstrip()}]}
        else:
            continue
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)


if __name__ == "__main__":
    serve()
    if "--farewell" in sys.argv:
        Path("farewell").touch()
