"""Posting the result of one of the app's tools to a hub."""

import httpx2
from msgspec import UNSET

from soba.client.posted_run import post
from soba.core.errors import ConfigError
from soba.core.hub_protocol import AppToolResult
from soba.core.protocols import ToolResult
from soba.engine.remote.tool_images import text_to_send


async def post_tool_result(
    http: httpx2.AsyncClient, run_route: str, call_id: str, result: ToolResult, timeout: float
) -> None:
    """Post `result`, retrying for `timeout` seconds. Raises SobaError."""
    route, images = f"{run_route}/tool-results", tuple(image.data for image in result.images)
    text = text_to_send(result.text, images)
    try:
        await post(
            http, route, AppToolResult(call_id, text, result.is_error, images or UNSET), timeout
        )
    except ConfigError as error:
        if not images:
            raise
        # A proxy may refuse the large body, and the run would wait for a result that never comes.
        text = f"{result.text}\n[The tool's images could not be sent: {error} Tell the user so.]"
        await post(http, route, AppToolResult(call_id, text, result.is_error), timeout)
