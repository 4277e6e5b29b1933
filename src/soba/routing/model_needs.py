"""What a request to the endpoint needs of a model, and whether an offered model meets it."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from soba.core.offers import OfferedModel
from soba.models.model_info import ASSUMED_WINDOW

Lack = Literal["images", "tools", "size"]
"""A need that a model is known not to meet."""


class ModelNeeds(Struct, frozen=True, kw_only=True):
    """The abilities that a request needs. The default is what any chat model has."""

    embeddings: bool = False
    images: bool = False
    tools: bool = False
    most_tokens: int = 0
    """A high estimate of the input. A window of this size surely holds it."""
    fewest_tokens: Callable[[], int] = lambda: 0
    """Counts a low estimate, which a smaller window surely cannot hold. It reads the text."""

    def lack(self, model: OfferedModel) -> Lack | None:
        """Return a need that the model surely cannot meet. It is `size` only if that is all."""
        if self.images and model.vision is False:
            return "images"
        if self.tools and not model.tools:
            return "tools"
        window = model.context_window
        if window and self.most_tokens > window and self.fewest_tokens() > window:
            return "size"
        return None

    def doubts(self, model: OfferedModel) -> tuple[bool, float]:
        """Rank a model by what it may fail to do. `NO_DOUBTS` is the lowest rank.

        Of the windows that may be too small, the largest ranks lowest. So a conversation that
        grows never moves back to a smaller one.
        """
        window = model.context_window or ASSUMED_WINDOW
        return self.images and not model.vision, 1 / window if self.most_tokens > window else 0

    def explain(self, lack: Lack, model: OfferedModel) -> str:
        """Word a lack as a sentence."""
        if lack == "images":
            return f"`{model.id}` has no vision, and the request has an image."
        if lack == "tools":
            return f"`{model.id}` cannot call tools."
        return (
            f"The input exceeds the context window: at least {self.fewest_tokens()} tokens > "
            f"{model.context_window} maximum, for `{model.id}`."
        )


NO_DOUBTS = (False, 0)
