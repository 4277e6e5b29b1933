"""Looking files up on Hugging Face, and downloading them."""

import contextlib
import hashlib
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx2
import msgspec
from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from soba.core.errors import ModelError
from soba.models.embedded.child_protocol import ProgressCallback
from soba.models.embedded.download_cache import (
    ModelDownloadCache,
    PinnedModelFile,
    PinnedModelRevision,
)
from soba.models.embedded.gguf_selection import select_gguf_files
from soba.models.embedded.model_source import HuggingFaceModel

_LOOKUP_TIMEOUT_SECONDS = 60


def resolve_pin(model: HuggingFaceModel) -> PinnedModelRevision:
    """Pin `model` to the revision, sizes and checksums that Hugging Face has now."""
    with _translate_errors(model.repo):
        info = HfApi().model_info(model.repo, timeout=_LOOKUP_TIMEOUT_SECONDS)
        revision = info.sha or "main"
        files = []
        for path in select_gguf_files(model, [file.rfilename for file in info.siblings or ()]):
            found = get_hf_file_metadata(hf_hub_url(model.repo, path, revision=revision))
            if not (found.size and found.etag and re.fullmatch("[0-9a-f]{64}", found.etag)):
                message = f"The hub gives no size and SHA-256 to check {model.repo}/{path} against."
                raise ModelError("download", message)
            files.append(PinnedModelFile(path, found.size, found.etag))
    return PinnedModelRevision(model.repo, revision, tuple(files))


def with_available_revision(pin: PinnedModelRevision) -> PinnedModelRevision:
    """Return `pin`, moved to `main` if a mirror lacks its revision. The checksums still apply."""
    with _translate_errors(pin.repo):
        try:
            get_hf_file_metadata(hf_hub_url(pin.repo, pin.files[0].path, revision=pin.revision))
        except errors.HfHubHTTPError as error:
            if error.response.status_code != 404:
                raise
            return msgspec.structs.replace(pin, revision="main")
    return pin


def bytes_left(pin: PinnedModelRevision, cache: ModelDownloadCache) -> int:
    """Return how many of the pinned bytes are not yet in the staging folder."""
    return sum(max(0, file.size - _size(cache.staging / file.name)) for file in pin.files)


def download(
    pin: PinnedModelRevision, cache: ModelDownloadCache, report_progress: ProgressCallback
) -> None:
    """Download or resume each pinned file in the staging folder, and verify its checksum."""
    before = 0

    def progress(position: int) -> None:
        report_progress(f"Downloading {cache.name}", before + position, pin.size)

    for file in pin.files:
        path = cache.staging / file.name
        if _size(path) > file.size:
            path.unlink()
        # hf_hub_download would be shorter, but it starts afresh in every process.
        with _translate_errors(pin.repo), _ProgressWriter(path, progress) as target:
            progress(target.tell())
            if target.tell() < file.size:
                url = hf_hub_url(pin.repo, file.path, revision=pin.revision)
                headers = build_hf_headers() | {"Accept-Encoding": "identity"}
                http_get(url, target, resume_size=target.tell(), headers=headers)
        _verify(path, file, pin)
        before += file.size


def _verify(path: Path, file: PinnedModelFile, pin: PinnedModelRevision) -> None:
    with path.open("rb") as content:
        found = hashlib.file_digest(content, "sha256").hexdigest()
    if found != file.sha256:
        path.unlink()
        raise ModelError(
            "checksum",
            f"{pin.repo}/{file.path} does not have its pinned checksum, so it was deleted: "
            f"expected SHA-256 {file.sha256}, got {found}. Run again to download it afresh.",
        )


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


class _ProgressWriter(io.BufferedWriter):
    """A file that is appended to, and that reports its length as it grows."""

    def __init__(self, path: Path, progress: Callable[[int], None]) -> None:
        super().__init__(io.FileIO(path, "a"))
        self._progress = progress

    def write(self, data: Any, /) -> int:
        written = super().write(data)
        self._progress(self.tell())
        return written


@contextlib.contextmanager
def _translate_errors(repo: str) -> Iterator[None]:
    """Turn the errors of huggingface_hub and of HTTP into ModelErrors with advice."""
    host = urlsplit(constants.ENDPOINT).netloc.rpartition("@")[2]
    try:
        yield
    except errors.HFValidationError as error:
        raise ModelError("model_not_found", f"{repo} is not a repository's name.") from error
    except errors.OfflineModeIsEnabled as error:
        message = f"{repo} is not downloaded yet, and HF_HUB_OFFLINE forbids downloading it."
        raise ModelError("download", message) from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status in (401, 403, 404):
            raise ModelError(
                "model_not_found",
                f"{host} does not serve {repo} (HTTP {status}). Check the name; a private or "
                "gated model needs HF_TOKEN, and a local path starts with ./ or /.",
            ) from error
        message = f"{host} answered HTTP {status} for {repo}. Run again later to go on."
        raise ModelError("download", message) from error
    except httpx2.HTTPError as error:
        cause = str(error).rstrip(".") or type(error).__name__
        message = f"Cannot download {repo} from {host}: {cause}. Run again to go on from here."
        raise ModelError("download", message) from error
