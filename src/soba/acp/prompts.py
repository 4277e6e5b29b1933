"""Converting an editor's prompt into a task and its images."""

import base64
import contextlib
from collections.abc import Callable
from urllib.parse import unquote

from acp import schema

from soba.core.command_text import split_command_text
from soba.core.errors import ConfigError
from soba.core.images import Image, media_type, parse_image
from soba.core.markdown import code_block
from soba.session.command_arguments import join_arguments

PromptBlock = (
    schema.TextContentBlock
    | schema.ImageContentBlock
    | schema.AudioContentBlock
    | schema.ResourceContentBlock
    | schema.EmbeddedResourceContentBlock
)


def parse_prompt(
    blocks: list[PromptBlock], is_private: Callable[[str], bool]
) -> tuple[str, str, list[Image]]:
    """Return the task's words, the text that is attached to it, and its images.

    Raises ConfigError for unsupported content.

    An embedded resource is named where the user mentioned it, and its text follows the whole task.
    A link is only named, so that the model reads it with its tools and under their permissions.
    Nor is more than the name kept of a file whose path `is_private`.
    """
    words: list[str] = []
    attached: list[str] = []
    images: list[Image] = []

    def mention(name: str) -> None:
        # As a command's argument, a name with a space in it is still one word.
        is_argument = split_command_text(" ".join(words).lstrip())
        words.append(join_arguments([name]) if is_argument else name)

    for block in blocks:
        match block:
            case schema.TextContentBlock():
                words.append(block.text)
            case schema.ResourceContentBlock():
                mention(_display_name(block.uri))
            case schema.ImageContentBlock():
                images.append(_decode_image("An image", _decode_base64(block.data)))
            case schema.EmbeddedResourceContentBlock(resource=resource):
                mention(name := _display_name(resource.uri))
                # A selection has a fragment, such as #L1:5.
                if is_private(name) or is_private(_display_name(resource.uri.partition("#")[0])):
                    attached.append(f"{name} is private (denyPaths), so its content is left out.")
                elif isinstance(resource, schema.TextResourceContents):
                    attached.append(f"{name}:\n{code_block(resource.text)}")
                elif media_type(data := _decode_base64(resource.blob)):
                    images.append(_decode_image(name, data))
                else:
                    attached.append(f"{name}:\n{code_block(_decode_text(name, data))}")
            case _:
                raise ConfigError(f"Soba does not take {block.type}.")
    task = ""
    for word in words:
        task += word if task[-1:].isspace() or word[:1].isspace() else f" {word}"
    if images and not task.strip() and not attached:
        task = "(See the image.)"
    return task.strip(), "\n\n".join(attached), images


def _display_name(uri: str) -> str:
    return unquote(uri.removeprefix("file://")) if uri.startswith("file:///") else uri


def _decode_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError:
        raise ConfigError("An attachment is not valid base64.") from None


def _decode_image(name: str, data: bytes) -> Image:
    try:
        return parse_image(data)
    except ValueError as error:
        raise ConfigError(f"{name} {error}.") from None


def _decode_text(name: str, data: bytes) -> str:
    with contextlib.suppress(UnicodeError):
        if b"\0" not in data:
            return data.decode()
    raise ConfigError(f"{name} is neither UTF-8 text nor an image.")
