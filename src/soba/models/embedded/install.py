"""Getting a model from the hub onto its shelf."""

import contextlib
import fcntl
from collections.abc import Iterator

from soba.core.errors import ModelError
from soba.models.embedded import hub, smollm3
from soba.models.embedded.capacity import require_disk, require_memory
from soba.models.embedded.convert import convert
from soba.models.embedded.model_cache import ModelCache, Pin
from soba.models.embedded.names import DefaultModel, HubModel
from soba.models.embedded.reports import Tell
from soba.system.files import make_private_dir


def install(source: DefaultModel | HubModel, shelf: ModelCache, window: int, tell: Tell) -> None:
    """Make the model ready, going on from wherever an earlier attempt stopped."""
    # Looked up before anything is created, so that a mistyped name leaves nothing behind.
    pin = smollm3.PIN if isinstance(source, DefaultModel) else shelf.pin() or hub.look_up(source)
    try:
        with _locked(shelf, tell):
            if shelf.files():
                return
            make_private_dir(shelf.unfinished)
            if isinstance(source, DefaultModel):
                _install_default(pin, shelf, window, tell)
            else:
                _install_gguf(shelf.pin() or pin, shelf, tell)
    except OSError as error:
        message = f"Cannot save {source.name} in {shelf.folder}: {error.strerror or error}."
        raise ModelError("disk", message) from error


def _install_default(pin: Pin, shelf: ModelCache, window: int, tell: Tell) -> None:
    draft = shelf.unfinished / shelf.converted.name
    draft.unlink(missing_ok=True)
    require_disk(shelf.name, shelf.folder, hub.bytes_left(pin, shelf) + smollm3.CONVERTED_BYTES)
    require_memory(shelf.name, smollm3.CONVERTED_BYTES + smollm3.cache_bytes(window))
    hub.download(hub.as_mirrored(pin), shelf, tell)
    convert(shelf.unfinished, draft, lambda *counts: tell(f"Converting {shelf.name}", *counts))
    shelf.publish(draft)


def _install_gguf(pin: Pin, shelf: ModelCache, tell: Tell) -> None:
    for file in pin.files:
        # Parts of a split model that has lost another part are checked again, not fetched again.
        with contextlib.suppress(FileNotFoundError):
            (shelf.folder / file.name).replace(shelf.unfinished / file.name)
    require_disk(shelf.name, shelf.folder, hub.bytes_left(pin, shelf))
    require_memory(shelf.name, pin.size)
    shelf.record(pin)
    hub.download(pin, shelf, tell)
    for file in pin.files:
        shelf.publish(shelf.unfinished / file.name)


@contextlib.contextmanager
def _locked(shelf: ModelCache, tell: Tell) -> Iterator[None]:
    """The kernel releases the lock when its holder dies, so it is never stale."""
    make_private_dir(shelf.folder)
    with shelf.lock.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            tell(f"Waiting for another process that is downloading {shelf.name}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
