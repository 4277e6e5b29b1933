"""Choosing among the GGUF files of a repository."""

import re

from soba.core.errors import ModelError
from soba.models.embedded.model_source import HuggingFaceModel

_PREFERRED_QUANTS = ("Q4_K_M", "Q4_0", "Q8_0")
_SUFFIX = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$")
_MAX_LISTED = 30


def select_gguf_files(model: HuggingFaceModel, paths: list[str]) -> list[str]:
    """Pick the files of `model` from `paths`: one, or all the parts of a split model in order.

    Raises ModelError if no variant matches, or several do.
    """
    variants: dict[str, list[str]] = {}
    for path in sorted(paths):
        # An mmproj file is the image encoder that goes with a model.
        if path.endswith(".gguf") and "mmproj" not in path.lower():
            variants.setdefault(_SUFFIX.sub("", path), []).append(path)
    if not variants:
        raise ModelError("model_not_found", f"{model.repo} has no GGUF file.")

    if model.file:
        found = [stem for stem, parts in variants.items() if model.file in parts]
    elif model.quant:
        found = _matching_quant(variants, model.quant)
    else:
        preferred = (_matching_quant(variants, quant) for quant in _PREFERRED_QUANTS)
        found = next(filter(None, preferred), list(variants))
    if len(found) == 1:
        return variants[found[0]]

    choices = ", ".join(variants[stem][0] for stem in list(found or variants)[:_MAX_LISTED])
    raise ModelError(
        "model_not_found",
        f"{model.name} matches {'several files' if found else 'no file'}. "
        f"Name one of these as {model.repo}/FILE: {choices}",
    )


def _matching_quant(variants: dict[str, list[str]], quant: str) -> list[str]:
    # Whole words only: Q6_K is not Q6_K_L, and F16 is not BF16.
    word = re.compile(rf"(?:^|[-._/]){re.escape(quant)}(?:$|[-./])", re.IGNORECASE)
    return [stem for stem in variants if word.search(stem)]
