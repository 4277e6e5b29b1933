"""The errors that a translated request can end with, besides the provider's own."""

from soba.core.errors import ModelError
from soba.core.protocols import ModelReply


class UntranslatableRequest(ModelError):
    """The model cannot take a part of the request, and dropping it would change the answer."""

    def __init__(self, what: str, advice: str = "Leave that out") -> None:
        message = f"This model cannot take {what}. {advice}, or choose another model."
        super().__init__("rejected", message)


class RefusedReply(ModelError):
    """The model declined to go on, or the provider's content filter stopped it.

    A format that has an ending for this renders `reply`, which has the text so far and no calls.
    """

    def __init__(self, cause: ModelError, reply: ModelReply) -> None:
        super().__init__("refused", f"The answer is incomplete: {cause}.")
        self.reply = reply
