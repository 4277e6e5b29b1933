"""Telling the tools that an app runs from those that a provider would run itself."""

from typing import Any

from soba.gateway.inbound_request import InvalidRequest

# Anthropic defines these, and the app runs them.
_PREDEFINED = ("bash_", "text_editor_", "computer_", "memory_", "browser_toolset_", "wait_")


def is_run_by_app(tool: dict[str, Any]) -> bool:
    """Whether the app answers a tool's calls. A type that is unknown may be the provider's."""
    kind = tool.get("type")
    return kind in (None, "custom") or (isinstance(kind, str) and kind.startswith(_PREDEFINED))


def split_tools(
    tools: list[dict[str, Any]], tool_choice: dict[str, Any] | None
) -> tuple[list[dict[str, Any]], tuple[str, ...]]:
    """Return the app's tools, and the types of the provider's, which are left out.

    Raises InvalidRequest if the request makes no sense without the provider's.
    """
    own = list(filter(is_run_by_app, tools))
    if len(own) == len(tools):
        return tools, ()
    others = [tool for tool in tools if not is_run_by_app(tool)]
    types = tuple(dict.fromkeys(f"{tool['type']!s:.64}" for tool in others))[:32]
    forced = (tool_choice or {}).get("name")
    if not own or (forced and any(tool.get("name") == forced for tool in others)):
        raise InvalidRequest(
            f"`tools` needs {', '.join(types)}, and tools that the provider runs are not served "
            "here, as no budget can limit their cost. Send a tool with an `input_schema`, and run "
            "it in the app."
        )
    # What only the provider's search could have found, or its sandbox called, is offered directly.
    unusable = {"allowed_callers"}
    if any(kind.startswith("tool_search_") for kind in types):
        unusable.add("defer_loading")
    return [{key: tool[key] for key in tool if key not in unusable} for tool in own], types
