"""A call's result as hooks see it, in the shape of Claude Code's `tool_response`."""

import json
from typing import Any

from soba.core.protocols import ToolResult
from soba.session.hooks.tool_inputs import ToolInput


def tool_response(given: ToolInput, result: ToolResult) -> Any:
    """The fields of Claude Code's response that can be told from a call and its result."""
    fields, text = given.fields, result.text
    path = fields.get("file_path")
    match given.name:
        case "Bash":
            return {"stdout": text, "stderr": "", "interrupted": False, "isImage": False}
        case "Read":
            page = {"filePath": path, "content": text, "startLine": fields.get("offset") or 1}
            return {"type": "text", "file": page | {"numLines": text.count("\n") + 1}}
        case "Write":
            is_new = result.diff.startswith("--- /dev/null")
            written = {"filePath": path, "content": fields.get("content"), "success": True}
            return {"type": "create" if is_new else "update", **written}
        case "Edit":
            return {
                "filePath": path,
                "oldString": fields.get("old_string"),
                "newString": fields.get("new_string"),
                "replaceAll": fields.get("replace_all"),
                "success": True,
            }
        case "MultiEdit":
            return {"filePath": path, "edits": fields.get("edits"), "success": True}
        case "Grep" | "Glob":
            return {"content": text}
        case "WebFetch":
            return {"url": fields.get("url"), "result": text}
        case "TodoWrite":
            return {"newTodos": fields.get("todos")}
    return [{"type": "text", "text": text}]


def response_text(response: Any) -> str:
    """The text for the model in a response that a hook has given in place of a call's own."""
    match response:
        case str(text) | {"file": {"content": str(text)}} | {"result": str(text)}:
            return text
        case {"stdout": str(text)}:
            return "\n".join(filter(None, [text, str(response.get("stderr") or "")]))
        case {"content": content}:
            return response_text(content)
        case list(blocks) if all(isinstance(block, dict) and "text" in block for block in blocks):
            return "\n".join(str(block["text"]) for block in blocks)
    return json.dumps(response, ensure_ascii=False)
