"""Reading a run's server-sent events from a hub."""

import contextlib
from collections.abc import AsyncGenerator

import httpx2
import msgspec

from soba.client.backoff import Backoff
from soba.core.events import Event
from soba.core.hub_protocol import MAX_MESSAGE_BYTES

_EVENT_TYPES = {str(kind.__struct_config__.tag): kind for kind in Event.__subclasses__()}


class EventStreamReader:
    """Reads each of a run's events once and in order, reconnecting whenever the stream breaks."""

    def __init__(self, http: httpx2.AsyncClient, route: str, timeout: float) -> None:
        self.seq = 0
        """The sequence number of the last event received."""
        self.timeout = timeout
        """The seconds to keep trying to reconnect. It may be changed during `read`."""
        self._http, self._route = http, f"{route}/events"

    async def read(self) -> AsyncGenerator[Event, None]:
        """Yield events until the caller stops. Raises SobaError if the hub is lost or refuses."""
        backoff = Backoff(self._http, self.timeout)
        while True:
            backoff.timeout = self.timeout
            try:
                async with self._http.stream(
                    "GET", self._route, headers={"Last-Event-ID": str(self.seq)}
                ) as response:
                    if not response.is_success:
                        await response.aread()
                        await backoff.after_error_response(response)
                        continue
                    try:
                        async for message in httpx2.EventSource(response, MAX_MESSAGE_BYTES):
                            self.seq = int(message.id)
                            # Skip an event that only a later version of Soba understands.
                            with contextlib.suppress(KeyError, ValueError):
                                fields = msgspec.json.decode(message.data)
                                event = msgspec.convert(fields, _EVENT_TYPES[fields["type"]])
                                yield event
                    finally:
                        backoff = Backoff(self._http, self.timeout)
                await backoff.after_connection_error(None)
            except httpx2.HTTPError as error:
                await backoff.after_connection_error(error)
