"""Creating a run on a hub and cancelling it, with requests that are safe to send twice."""

import os
from collections.abc import Callable

import httpx2
import msgspec

from soba.client.backoff import Backoff
from soba.client.request_inputs import discard_uploads
from soba.core.hub_protocol import RunRequest
from soba.system import tracing

_CREATE_RETRY_SECONDS = 10
_UNCONFIRMED_RETRY_SECONDS = 60
"""The minimum once a request may have started a run, which giving up would leave unread."""


class PostedRun:
    """One request for a run, and what is known of whether the hub has acted on it."""

    def __init__(self, request: RunRequest) -> None:
        self.request = request
        self.id = self.session_id = ""
        """Empty until the hub has answered."""
        self.answer = b""
        """The run's state when it was created, as JSON."""
        self.seq = 0
        """The sequence number of the last event that was received."""
        self.cancel_sent = False
        """Whether the hub has accepted a request to cancel the run."""
        self._headers = {"Idempotency-Key": os.urandom(16).hex()}
        if traceparent := tracing.current_traceparent():
            self._headers["traceparent"] = traceparent
        self._may_exist = False

    @property
    def route(self) -> str:
        """The path of the run, once it has an id."""
        return f"/v1/runs/{self.id}"

    async def create(self, http: httpx2.AsyncClient, is_cancelled: Callable[[], bool]) -> bool:
        """Post the request until the hub answers, and return True. Raises SobaError.

        Returns False once `is_cancelled()`, unless an earlier try may have created the run: only
        the answer to another try can then give the id that cancelling it needs.
        """
        try:
            return await self._post_until_answered(http, is_cancelled)
        finally:
            if not self._may_exist:
                images, files = self.request.images or (), self.request.files or {}
                await discard_uploads(http, [*images, *files.values()])

    async def _post_until_answered(
        self, http: httpx2.AsyncClient, is_cancelled: Callable[[], bool]
    ) -> bool:
        backoff = Backoff(http, _CREATE_RETRY_SECONDS)
        body = msgspec.json.encode(self.request)
        while self._may_exist or not is_cancelled():
            existed, self._may_exist = self._may_exist, True
            try:
                response = await http.post("/v1/runs", content=body, headers=self._headers)
            except httpx2.HTTPError as error:
                if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout):
                    self._may_exist = existed
                else:
                    backoff.timeout = _UNCONFIRMED_RETRY_SECONDS
                await backoff.after_connection_error(error)
                continue
            if response.is_success:
                state, self.answer = response.json(), response.content
                self.id, self.session_id = state["id"], state["session_id"]
                return True
            if response.status_code >= 500:
                backoff.timeout = _UNCONFIRMED_RETRY_SECONDS
            else:
                self._may_exist = existed
            await backoff.after_error_response(response)
        return False

    async def cancel(self, http: httpx2.AsyncClient, timeout: float) -> None:
        """Ask the hub to cancel the run, if there may be one. Raises SobaError."""
        if not self.cancel_sent and (self.id or await self.create(http, lambda: True)):
            await post(http, f"{self.route}/cancel", {}, timeout)
            self.cancel_sent = True


async def post(http: httpx2.AsyncClient, route: str, body: object, timeout: float) -> None:
    """Post `body`, retrying for `timeout` seconds. Raises SobaError."""
    backoff = Backoff(http, timeout)
    while True:
        try:
            response = await http.post(route, content=msgspec.json.encode(body))
            if response.is_success:
                return
            await backoff.after_error_response(response)
        except httpx2.HTTPError as error:
            await backoff.after_connection_error(error)
