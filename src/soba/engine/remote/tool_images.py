"""Carrying the images in an app tool's result through a hub.

An older hub or worker ignores the images, and passes on only the text. So the text travels with a
note that they were lost, which is removed where they arrive.
"""

from collections.abc import Sequence

from soba.core.images import Image, parse_image

MAX_IMAGES = 20
MAX_TOTAL_BYTES = 10_000_000
"""As Base64, and with the longest text, this fits in a request to a hub."""

_LOST_NOTE = (
    "\n[The tool's images are left out, as the hub or the machine has a version of Soba that is "
    "too old to pass them on. Tell the user so.]"
)


def parse_tool_images(contents: Sequence[bytes]) -> tuple[Image, ...]:
    """Check the images of one result. Raises ValueError with a clause that says what is wrong."""
    if len(contents) > MAX_IMAGES or sum(map(len, contents)) > MAX_TOTAL_BYTES:
        raise ValueError(
            f"a result may have at most {MAX_IMAGES} images, and {MAX_TOTAL_BYTES // 10**6} MB of "
            "them in all"
        )
    images = []
    for number, content in enumerate(contents, 1):
        try:
            images.append(parse_image(content))
        except ValueError as error:
            raise ValueError(f"image {number} {error}") from None
    return tuple(images)


def text_to_send(text: str, images: Sequence[bytes]) -> str:
    """The text that travels with `images`. It may have been through this function already."""
    return text.removesuffix(_LOST_NOTE) + _LOST_NOTE if images else text


def text_received(text: str, images: Sequence[bytes]) -> str:
    """The text for the model, given the images that have arrived with it."""
    return text.removesuffix(_LOST_NOTE) if images else text
