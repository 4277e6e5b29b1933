"""Reading the YAML front matter of a Markdown file."""

import re
from typing import Any

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*$", re.DOTALL | re.MULTILINE)


def split_front_matter(text: str) -> tuple[dict[str, Any], str]:
    """Return a file's fields, in which every scalar is a string, and the text after them."""
    if not (found := _FRONT_MATTER.match(text)):
        return {}, text
    import yaml

    try:
        fields = yaml.load(found[1], yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        # People write a colon in a description with no quotes, and other agents accept it.
        fields = dict(re.findall(r"^([\w-]+):[ \t]*(.+)$", found[1], re.MULTILINE))
    return fields if isinstance(fields, dict) else {}, text[found.end() :]
