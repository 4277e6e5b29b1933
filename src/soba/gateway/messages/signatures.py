"""The signature of a translated reply's thinking, which holds what its model wants back."""

from msgspec.structs import replace

from soba.core.messages import AssistantMessage, OpaqueProviderState
from soba.gateway.provider_state import decode_state, encode_state


def sign(reply: AssistantMessage, *, with_reasoning: bool) -> str:
    """Encode a reply's state, `with_reasoning` if the app is not shown that and cannot send it."""
    if not (state := reply.echo):
        return encode_state(None)
    reasoning = reply.reasoning if with_reasoning else ""
    return encode_state(replace(state, data={"state": state.data, "reasoning": reasoning}))


def read_signature(signature: str) -> tuple[OpaqueProviderState | None, str]:
    """Return the state and the reasoning in a signature. Claude's own has neither."""
    match decode_state(signature):
        case OpaqueProviderState(data={"state": data, "reasoning": str(reasoning)}) as state:
            return replace(state, data=data), reasoning
    return None, ""
