"""Which paths hold the user's authority or credentials, and what lies on the way to them.

The user's authority is whatever Soba, or an agent that it starts, takes as the user's own word:
settings, keys, grants, sessions, instructions, commands and skills. A path counts whether or not it
exists, and whether or not this session reads it, since the next one may.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from soba.config.cloud_providers import CREDENTIAL_PATH_VARIABLES
from soba.config.home import (
    AGENTS_FOLDER,
    COMMANDS_FOLDER,
    INSTRUCTIONS_FILE,
    SKILL_FILE,
    candidate_homes,
    scratch_home_of,
    skill_roots,
)
from soba.config.loader import Config
from soba.config.providers import all_providers
from soba.config.settings import AcpAgentSettings
from soba.config.worktree_records import group_folder, worktrees_of
from soba.core.errors import ConfigError
from soba.sandbox.git_layout import find_git_layout
from soba.sandbox.placeholders import Placeholder, remove_unused_placeholders
from soba.sandbox.profile import parents
from soba.sandbox.workspace import Workspace, named_credentials
from soba.sandbox.writable_folders import note_writable_folders
from soba.system.git import repository_root

if TYPE_CHECKING:
    from soba.sandbox.private_files import PrivateFiles

_NamedPaths = dict[str, Placeholder]
"""Paths as programs open them, with links unresolved, and what may stand in for each."""

# A home is hidden as a whole. These entries are listed because one may be a link that leads out.
_SOBA_ENTRIES = (
    *("config.json", "credentials.json", "mcp-tokens.json", "hub.db"),
    *(
        "worker",
        "worker/grants.json",
        "sessions",
        "session-choices",
        "runs",
        "snapshots",
        "worktrees",
    ),
)
_AGENT_HOMES = {
    # The usual folder and the variable that moves it: its secrets, and its settings.
    ("~/.claude", "CLAUDE_CONFIG_DIR"): (
        (".credentials.json", ".claude.json"),
        ("settings.json", "CLAUDE.md"),
    ),
    ("~/.codex", "CODEX_HOME"): (
        ("auth.json", ".env"),
        ("config.toml", "hooks.json", "rules", "AGENTS.md"),
    ),
}
_OPENCODE_VARIABLES: dict[str, tuple[str, Placeholder]] = {
    "XDG_CONFIG_HOME": ("/opencode", "folder"),
    "XDG_CACHE_HOME": ("/opencode", "folder"),  # it installs the user's plugins there
    "OPENCODE_CONFIG_DIR": ("", "folder"),
    "OPENCODE_CONFIG": ("", "json"),
}
_MAX_LINKS = 40


def guarded_workspace(
    config: Config,
    temp: Path,
    added: tuple[Path, ...],
    skill_folders: Iterable[Path],
    *,
    confined: bool,
    keep_temp: bool = False,
) -> Workspace:
    """Build a session's workspace, with the user's authority and credentials closed in it.

    Raises ConfigError if `denyPaths` covers one of its folders, after removing the empty `temp`
    unless `keep_temp` is set.
    """
    try:
        private_files = private_files_for(config, added, temp)
    except ConfigError:
        if not keep_temp:
            temp.rmdir()
        raise
    folders = (config.workspace, *added, temp)
    note_writable_folders(config.workspace, *added)
    secret, public = _authority(config, confined)
    tracer = _PathTracer()
    hidden: list[str] = []
    read_only: list[str] = []
    pinned: dict[str, Placeholder] = {}

    for named, ends in ((secret, hidden), (public, read_only)):
        for name, placeholder in named.items():
            end, waypoints = tracer.trace(name)
            # To choose a skill's folder as the workspace is to ask for it to be edited.
            if ends is hidden or Path(end) not in folders:
                ends.append(end)
                _pin(pinned, waypoints, end, placeholder)

    # A project can hold a path such as $XDG_CACHE_HOME/huggingface/token that will never exist. It
    # is not worth placeholders, or Landlock's ban on new files, unless the folder has those anyway.
    inside = tuple(os.path.join(folder, "") for folder in folders)
    affected = tuple(prefix for prefix in inside if any(path.startswith(prefix) for path in pinned))
    credential_links = set()
    for name, placeholder in named_credentials(_shared_variables(config)).items():
        end, waypoints = tracer.trace(name)
        hidden.append(end)
        links = set(filter(tracer.is_link, waypoints))
        credential_links |= links
        if end.startswith(affected) or (end.startswith(inside) and os.path.lexists(name)):
            _pin(pinned, [path for path in waypoints if path not in links], end, placeholder)

    # Git would commit a file that stands in, and `git add` fails on one that is hidden. It skips a
    # socket, but a program that expects its credentials there cannot open one.
    for path, placeholder in pinned.items():
        is_file = placeholder in ("file", "json")
        if is_file and path.startswith(inside) and repository_root(Path(path).parent):
            is_home = any(tracer.trace(home)[0] == path for home in candidate_homes())
            pinned[path] = "socket" if is_home else "none"

    return Workspace(
        root=config.workspace,
        temp=temp,
        added=added,
        hidden=_outermost(hidden, folders),
        read_only_paths=tuple(map(Path, dict.fromkeys(read_only))),
        pinned=dict(sorted(pinned.items())),
        credential_links=tuple(sorted(credential_links - pinned.keys())),
        private_folder=config.home.state,
        extra_readable=tuple(f for f in skill_folders if not config.workspace.is_relative_to(f)),
        confined=confined,
        private_files=private_files,
        shared_git_folder=config.worktree.common if config.worktree else None,
    )


def private_files_for(
    config: Config, added: Sequence[Path] = (), temp: Path | None = None
) -> "PrivateFiles | None":
    """Apply `denyPaths`, if it is set, to a session's folders and the repositories around them.

    What is private in a checkout is private in each of Soba's worktrees of it, even a later one.
    """
    if not config.settings.deny_paths:
        return None
    from soba.sandbox.private_files import PrivateFiles

    folders = [config.workspace, *added]
    layouts = list(filter(None, map(find_git_layout, folders)))
    projects = [*folders, *(layout.work_tree for layout in layouts)]
    repositories = {(one.work_tree, one.git_folder) for one in layouts if one.git_folder}
    if own := config.worktree:
        projects += (*own.origins(config.workspace), *own.checkouts)
        repositories |= {(checkout, own.common) for checkout in own.checkouts}
    copies = {(checkout, group_folder(common)) for checkout, common in repositories}
    for common in {common for _, common in repositories}:
        # Made from another checkout, or under another XDG_DATA_HOME.
        for one in worktrees_of(config.home, common):
            copies |= {(checkout, one.folder.parent) for checkout in one.checkouts}
    needed = [*folders, *filter(None, [temp])]
    return PrivateFiles(config.settings.deny_paths, [*dict.fromkeys(projects)], needed, [*copies])


def remove_leftover_placeholders(workspace: Workspace) -> None:
    """Remove the placeholders that a killed session left, whichever workspace that one had."""
    hidden = list(map(str, workspace.hidden))
    above = (folder for path in hidden for folder in parents(path))
    remove_unused_placeholders({*workspace.pinned, *hidden, *above})


def _shared_variables(config: Config) -> set[str]:
    """The variables in `commandEnv`, but for those that lead to the model's own credentials."""
    settings = config.settings
    provider = all_providers(settings.registry).get(settings.provider or "")
    own = CREDENTIAL_PATH_VARIABLES[provider.cloud] if provider and provider.cloud else ()
    return set(settings.command_env).difference(own)


def _authority(config: Config, confined: bool) -> tuple[_NamedPaths, _NamedPaths]:
    """List the user's authority: the paths to hide, and those that only must not change."""
    home, settings = config.home, config.settings
    secret: _NamedPaths = dict.fromkeys(map(str, (home.config, home.state)), "folder")
    public: _NamedPaths = {}
    homes = candidate_homes()
    for folder, is_chosen_by_existing in homes.items():
        secret.setdefault(folder, "file" if is_chosen_by_existing else "folder")
        secret |= dict.fromkeys(_links_among(folder, _SOBA_ENTRIES), "none")
    sessions = (settings.session_dir, config.session_folder, *config.hidden_paths)
    secret |= dict.fromkeys(map(str, filter(None, sessions)), "folder")

    secret["~/.claude.json"] = "json"
    for (usual, variable), (secrets, agent_settings) in _AGENT_HOMES.items():
        for folder in filter(None, (usual, os.environ.get(variable))):
            secret[folder] = "folder"
            secret |= dict.fromkeys(_links_among(folder, secrets), "none")
            public |= dict.fromkeys(_links_among(folder, agent_settings), "none")

    if opencode := settings.acp_agents.get("opencode"):
        public |= _opencode_settings(_path_variables(opencode))
    if gemini := settings.acp_agents.get("gemini-cli"):
        secret[f"{_path_variables(gemini).get('GEMINI_CLI_HOME', '~')}/.gemini"] = "folder"

    own_file, *given_files = map(str, config.files)
    secret[own_file] = "none"
    if config.given_file:
        given_files.append(str(config.given_file))
    every = (settings, *config.unmerged_settings)
    in_entries = any(one.api_key or one.mcp_servers or one.acp_agents for one in every)
    may_hold_secret = config.given_keys or in_entries or confined
    (secret if may_hold_secret else public).update(dict.fromkeys(given_files, "none"))

    # An app's test reads nothing in the developer's home. Its calls are the developer's own.
    if scratch_home_of(home.config):
        return secret, public
    for root in skill_roots(homes):
        public[root] = "folder"
        with suppress(OSError):
            skills = os.listdir(os.path.expanduser(root))
            public |= dict.fromkeys((f"{root}/{name}" for name in skills), "none")
            files = (f"{name}/{SKILL_FILE}" for name in skills)
            public |= dict.fromkeys(_links_among(root, files), "none")
    for folder in map(os.path.expanduser, homes):
        public |= _personal_files(folder)
    return secret, public


def _path_variables(agent: AcpAgentSettings) -> dict[str, str]:
    """Those of an ACP agent's variables that hold an absolute path."""
    from soba.config.acp_agents import expand_env

    variables = dict(os.environ)
    with suppress(ConfigError):  # the agent cannot start
        variables |= expand_env(agent)
    return {name: value for name, value in variables.items() if os.path.isabs(value)}


def _opencode_settings(variables: Mapping[str, str]) -> _NamedPaths:
    """Where opencode finds the user's settings and plugins, given these variables."""
    paths: _NamedPaths = dict.fromkeys(("~/opencode.json", "~/opencode.jsonc"), "json")
    paths |= dict.fromkeys(("~/.opencode", "~/.config/opencode", "~/.cache/opencode"), "folder")
    for variable, (below, placeholder) in _OPENCODE_VARIABLES.items():
        if value := variables.get(variable):
            paths[value + below] = placeholder
    return paths


def _personal_files(home: str) -> _NamedPaths:
    """List a Soba home's instructions, commands and sub-agents, and all that they lead to."""
    instructions = f"{home}/{INSTRUCTIONS_FILE}"
    folders = [f"{home}/{name}" for name in (COMMANDS_FOLDER, AGENTS_FOLDER)]
    if not (os.path.isdir(home) and any(map(os.path.lexists, (instructions, *folders)))):
        return {}
    from soba.sandbox.personal_files import imported_paths, links_below

    links = (link for folder in folders for link in links_below(folder))
    files = [instructions, *imported_paths(instructions), *links]
    named: _NamedPaths = dict.fromkeys(folders, "folder")
    return named | dict.fromkeys(files, "none")


def _links_among(folder: str, names: Iterable[str]) -> Iterator[str]:
    if os.path.isdir(folder := os.path.expanduser(folder)):
        yield from filter(os.path.islink, (f"{folder}/{name}" for name in names))


def _pin(
    pinned: dict[str, Placeholder], waypoints: Sequence[str], end: str, placeholder: Placeholder
) -> None:
    """Add a path and the way to it. Where two names lead to one path, the first decides."""
    for path in (*waypoints, end):
        if not f"{path}/".startswith(("/dev/", "/proc/")):  # as in `--config <(...)`
            pinned.setdefault(path, placeholder if path == end else "folder")


def _outermost(hidden: Sequence[str], folders: Sequence[Path]) -> tuple[Path, ...]:
    """Leave out the paths that another hides already, since each entry slows every command."""
    opened = set(map(str, folders))
    is_hidden = dict.fromkeys(opened, False) | dict.fromkeys(hidden, True)
    return tuple(
        Path(path)
        for path in dict.fromkeys(hidden)
        if path in opened
        or not next((is_hidden[p] for p in parents(path) if p in is_hidden), False)
    )


class _PathTracer:
    """Resolves paths one name at a time, as the kernel does, and looks at each name only once."""

    def __init__(self) -> None:
        self._targets: dict[str, str] = {}

    def is_link(self, path: str) -> bool:
        """Whether an absolute path is a symbolic link."""
        if path not in self._targets:
            try:
                self._targets[path] = os.readlink(path)
            except OSError:
                self._targets[path] = ""
        return bool(self._targets[path])

    def trace(self, name: str) -> tuple[str, list[str]]:
        """Return where a path leads, and every folder and link that decides that."""
        name = os.path.expanduser(name)
        waiting = (name if os.path.isabs(name) else f"{os.getcwd()}/{name}").split("/")[::-1]
        here, waypoints, links = "", [], 0
        while waiting:
            if (part := waiting.pop()) == "..":
                here = here.rpartition("/")[0]
            elif part not in ("", "."):
                waypoints.append(step := f"{here}/{part}")
                if self.is_link(step) and (links := links + 1) <= _MAX_LINKS:
                    waiting += self._targets[step].split("/")[::-1]
                    here = "" if os.path.isabs(self._targets[step]) else here
                else:
                    here = step
        return here or "/", waypoints
