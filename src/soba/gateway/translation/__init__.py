"""Sending a `GatewayRequest` on a model's own wire."""

from soba.gateway.translation.errors import RefusedReply, UntranslatableRequest
from soba.gateway.translation.tries import ReplyPart, ReplyParts, translate

__all__ = ["RefusedReply", "ReplyPart", "ReplyParts", "UntranslatableRequest", "translate"]
