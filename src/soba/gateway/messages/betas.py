"""Which of the features in an `anthropic-beta` header a provider is asked for."""

import re
from collections.abc import Iterable

from soba.config.settings import ProviderDefinition

BETAS_FIELD = "anthropic_beta"
"""The field of the body in which the header's names travel to a worker, as they do to Bedrock."""

_DATED_NAME = re.compile(r"([a-z0-9-]{1,64}?)-\d{4}-?\d\d-?\d\d", re.ASCII)
# Bedrock and Vertex AI reject a request with a name that they do not know.
_ON_CLOUDS = {
    *("computer-use", "context-management", "effort", "interleaved-thinking"),
    *("token-efficient-tools", "tool-examples", "tool-search-tool"),
}
_CLOUD_NAMES = {"advanced-tool-use-2025-11-20": "tool-search-tool-2025-10-19"}
# None of these raises a price, starts work at the provider or reaches what is stored there.
_ALLOWED = _ON_CLOUDS | {
    *("advanced-tool-use", "claude-code", "fine-grained-tool-streaming", "inline-tools"),
    *("mid-conversation-output-config", "mid-conversation-system"),
    *("mid-conversation-system-clear-at", "mid-conversation-tool-changes"),
    *("model-context-window-exceeded", "output-128k", "structured-outputs", "task-budgets"),
    *("thinking-binding-controls", "thinking-display-titles", "thinking-display-updates"),
    "thinking-token-count",
}


def allowed_betas(names: Iterable[str], provider: ProviderDefinition) -> list[str]:
    """Return the names that may be sent to a provider, as that provider knows them."""
    allowed = _ALLOWED
    if provider.cloud in ("bedrock", "vertex"):
        names, allowed = (_CLOUD_NAMES.get(name, name) for name in names), _ON_CLOUDS
    matches = map(_DATED_NAME.fullmatch, dict.fromkeys(names))
    return [found[0] for found in matches if found and found[1] in allowed]
