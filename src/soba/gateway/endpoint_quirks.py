"""Learning from an endpoint's errors how the fields that the gateway adds have to be sent."""

from msgspec.structs import replace

from soba.core.models import DefaultReasoning
from soba.models.client import ModelClient
from soba.models.errors import ProviderError
from soba.models.fallbacks import drop_rejected_option

# The other fallbacks depend on one request's history, and so last only for that request.
_LASTING = ("wire", "may_lack_responses", "dialect", "stream_usage", "reasoning_summary")


def refuses_field(error: ProviderError, field: str) -> bool:
    """Whether the provider refused a request over this field. llama.cpp does so with a 500."""
    is_refusal = error.code in ("rejected", "not_found", "server") and error.status <= 500
    return is_refusal and error.says(field.replace("_", ".?"))


class QuirkLearner:
    """One request's copy of a client's settings, which the endpoint's errors correct.

    Many apps share the client, and an error can quote an app's own words. So a correction reaches
    the client only if the very next request succeeds.
    """

    def __init__(self, client: ModelClient) -> None:
        self._client = client
        self.settings = replace(
            client.request_settings, temperature=None, reasoning=DefaultReasoning()
        )
        self._unconfirmed: dict[str, object] = {}

    def learn(self, error: ProviderError) -> bool:
        """Change `settings` to avoid `error`, and return whether that was possible."""
        if not (fallback := drop_rejected_option(self.settings, error, has_images=False)):
            return False
        before, self.settings = self.settings, fallback[0]
        values = ((name, getattr(self.settings, name)) for name in _LASTING)
        self._unconfirmed = {name: new for name, new in values if new != getattr(before, name)}
        return True

    def doubt(self) -> None:
        """Note that the request after the latest correction has failed too."""
        self._unconfirmed = {}

    def confirm(self) -> None:
        """Note that a request has succeeded, so that later ones start with its correction."""
        if self._unconfirmed:
            client = self._client
            client.request_settings = replace(client.request_settings, **self._unconfirmed)
            self._unconfirmed = {}
