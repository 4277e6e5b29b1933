"""Installing a model from Hugging Face into the model cache."""

import contextlib
import fcntl
from collections.abc import Iterator

from soba.core.errors import ModelError
from soba.models.embedded import huggingface, smollm3
from soba.models.embedded.child_protocol import ProgressCallback
from soba.models.embedded.convert import convert
from soba.models.embedded.download_cache import ModelDownloadCache, PinnedModelRevision
from soba.models.embedded.model_source import DefaultEmbeddedModel, HuggingFaceModel
from soba.models.embedded.resource_checks import require_disk, require_memory
from soba.system.files import make_private_dir


def install(
    source: DefaultEmbeddedModel | HuggingFaceModel,
    cache: ModelDownloadCache,
    window: int,
    report_progress: ProgressCallback,
) -> None:
    """Download the model, and convert it if need be, resuming any earlier attempt."""
    # Looked up before anything is created, so that a mistyped name leaves nothing behind.
    pin = (
        smollm3.PIN
        if isinstance(source, DefaultEmbeddedModel)
        else cache.pin() or huggingface.resolve_pin(source)
    )
    try:
        with _locked(cache, report_progress):
            if cache.files():
                return
            make_private_dir(cache.staging)
            if isinstance(source, DefaultEmbeddedModel):
                _install_default(pin, cache, window, report_progress)
            else:
                _install_gguf(cache.pin() or pin, cache, report_progress)
    except OSError as error:
        message = f"Cannot save {source.name} in {cache.folder}: {error.strerror or error}."
        raise ModelError("disk", message) from error


def _install_default(
    pin: PinnedModelRevision,
    cache: ModelDownloadCache,
    window: int,
    report_progress: ProgressCallback,
) -> None:
    staged = cache.staging / cache.converted.name
    staged.unlink(missing_ok=True)
    require_disk(
        cache.name, cache.folder, huggingface.bytes_left(pin, cache) + smollm3.CONVERTED_BYTES
    )
    require_memory(cache.name, smollm3.CONVERTED_BYTES + smollm3.kv_cache_bytes(window))
    huggingface.download(huggingface.with_available_revision(pin), cache, report_progress)
    convert(
        cache.staging, staged, lambda *counts: report_progress(f"Converting {cache.name}", *counts)
    )
    cache.publish(staged)


def _install_gguf(
    pin: PinnedModelRevision, cache: ModelDownloadCache, report_progress: ProgressCallback
) -> None:
    for file in pin.files:
        # Parts of a split model that has lost another part are checked again, not fetched again.
        with contextlib.suppress(FileNotFoundError):
            (cache.folder / file.name).replace(cache.staging / file.name)
    require_disk(cache.name, cache.folder, huggingface.bytes_left(pin, cache))
    require_memory(cache.name, pin.size)
    cache.save_pin(pin)
    huggingface.download(pin, cache, report_progress)
    for file in pin.files:
        cache.publish(cache.staging / file.name)


@contextlib.contextmanager
def _locked(cache: ModelDownloadCache, report_progress: ProgressCallback) -> Iterator[None]:
    """Hold the model's install lock, which is never stale: the kernel frees a dead holder's."""
    make_private_dir(cache.folder)
    with cache.lock.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            report_progress(f"Waiting for another process that is downloading {cache.name}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
