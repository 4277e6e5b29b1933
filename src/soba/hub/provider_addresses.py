"""Keeps the addresses of the hub's own providers out of the errors and notices that apps get."""

import contextlib
import re
from urllib.parse import urlsplit

from msgspec.structs import replace

from soba.config.providers import all_providers
from soba.config.settings import Settings
from soba.core.events import Event, Notice, RunFinished
from soba.core.hub_protocol import CompletionChunk
from soba.gateway.error_chunks import error_chunk, read_error

# Any URL, as a cloud's address and the target of a redirect are in no setting.
_URL = r"https?://\S*[^\s.,:;)'\"]"


class ProviderAddressMask:
    """Masks every URL, and each configured provider's host, which a network error names alone."""

    def __init__(self, settings: Settings) -> None:
        providers = all_providers(settings.registry).values()
        hosts = set()
        for address in (settings.base_url, *(provider.base_url for provider in providers)):
            with contextlib.suppress(ValueError):
                hosts.add(urlsplit(address or "").hostname or "")
        names = [rf"(?<![\w.-]){re.escape(host)}(?!\.?[\w-])(?::\d+)?" for host in hosts if host]
        self._pattern = re.compile("|".join([_URL, *names]), re.IGNORECASE)

    def mask_text(self, text: str) -> str:
        """Return a message without addresses. One that begins it is the sentence's subject."""
        return self._pattern.sub(
            lambda found: "[address hidden]" if found.start() else "The hub's provider", text
        )

    def mask_event(self, event: Event) -> Event:
        """Return a hosted run's event, with no address in its notice or its error."""
        if isinstance(event, Notice):
            return replace(event, message=self.mask_text(event.message))
        if isinstance(event, RunFinished) and (error := event.result.error):
            error = replace(error, message=self.mask_text(error.message))
            return replace(event, result=replace(event.result, error=error))
        return event

    def mask_chunk(self, chunk: CompletionChunk) -> CompletionChunk:
        """Return a hosted completion's last chunk, with no address in its error."""
        if not chunk.status or chunk.status < 400:
            return chunk
        message, code = read_error(chunk)
        masked = error_chunk(chunk.id, self.mask_text(message), code, chunk.status)
        return replace(chunk, data=masked.data)
