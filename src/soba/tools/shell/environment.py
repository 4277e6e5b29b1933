"""The variables that a command starts with."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from soba.core.secrets import Secrets

# Nothing works without these, and a weak password can be a word in one.
_PLACES = ("PATH", "HOME", "XDG_CONFIG_HOME")
_INHERITED = (*_PLACES, "USER", "LOGNAME", "LANG", "LANGUAGE", "TZ")

# Nobody is there to press a key. Git's editor succeeds, so that a prepared message is accepted.
_UNATTENDED = {
    "TERM": "dumb",
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "EDITOR": "false",
    "VISUAL": "false",
    "GIT_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0",
}

# The tools that ignore XDG_CACHE_HOME, at least on macOS or when an older cache exists.
_CACHES = {
    "npm_config_cache": "npm",
    "CCACHE_DIR": "ccache",
    "GOCACHE": "go-build",
    "PIP_CACHE_DIR": "pip",
    "CLANG_MODULE_CACHE_PATH": "clang",
}
# What these keep in the user's cache was installed, and cannot be made again with no network.
_INSTALLED = (
    "Cypress",
    "deno",
    "huggingface",
    "ms-playwright",
    "node",
    "pypoetry",
    "torch",
)


def inherited(
    named: Sequence[str], key_variables: frozenset[str], secrets: Secrets
) -> tuple[dict[str, str], list[str]]:
    """The environment of any command, and the names that were kept out of it for holding a key."""
    variables, withheld = dict(_UNATTENDED), []
    for name in os.environ:
        if name in named or name in _INHERITED or name.startswith("LC_"):
            value = os.environ[name]
            if name in key_variables or (name not in _PLACES and secrets.found_in(value)):
                withheld.append(name)
            else:
                variables[name] = value
    return variables, sorted(withheld)


def private_caches(temp: Path) -> dict[str, str]:
    """Variables that move caches into the temp folder.

    The user's own stay read-only: code that is planted in a cache runs later, outside the sandbox.
    """
    cache = temp / "cache"
    users = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    with suppress(OSError):  # most often because an earlier command has had it made
        cache.mkdir()
        for name in _INSTALLED:
            if (users / name).is_dir():
                (cache / name).symlink_to(users / name)
        # pre-commit writes beside its index, which names the installed hooks by absolute path.
        (cache / "pre-commit").mkdir()
        shutil.copyfile(users / "pre-commit/db.db", cache / "pre-commit/db.db")
    return {"XDG_CACHE_HOME": str(cache)} | {v: str(cache / name) for v, name in _CACHES.items()}
