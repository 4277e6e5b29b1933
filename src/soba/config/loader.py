"""Loading the configuration from its files, the environment and the command line."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from soba.config.files import read_json_object
from soba.config.home import HomePaths, find_home
from soba.config.layers import ConfigLayer, SettingSource, merge_layers
from soba.config.provider_additions import split_additions
from soba.config.provider_binding import bind_to_providers, correct_case_of_ids
from soba.config.providers import env_value
from soba.config.setting_names import OPTIONS, assign, flatten, parse_setting
from soba.config.settings import ProviderDefinition, Settings
from soba.config.validation import validate_settings
from soba.config.workspace_keys import keys_above, keys_for
from soba.config.worktree_records import WorktreeRecord, find_worktree
from soba.core.errors import ConfigError
from soba.system.files import resolve_path

StrPath = str | os.PathLike[str]

_WORKSPACE_KEYS = ("$schema", "model", "limits")


class Config(Struct, frozen=True):
    """The loaded configuration: the effective settings, their sources, and the main folders."""

    settings: Settings
    sources: dict[str, SettingSource]
    """The layer that set each dotted key. A key that none set is absent."""
    home: HomePaths
    workspace: Path
    files: tuple[Path, ...]
    """The trusted configuration files: the user's own, and any that was passed explicitly."""
    given_keys: tuple[str, ...]
    """Every `apiKey` of every layer, even an overridden one, so that all are masked in output."""
    warnings: tuple[str, ...]
    hidden_paths: tuple[Path, ...] = ()
    """What no tool or command may read, besides Soba's own files and the usual credentials."""
    given_file: Path | None = None
    """The configuration file that was passed explicitly: absolute, with its links unresolved."""
    replaced_user_keys: frozenset[str] = frozenset()
    """The dotted keys for which a given file, a variable or a flag outranks the user's file."""
    unmerged_settings: tuple[Settings, ...] = ()
    """If there are `workspaces`, each layer's and entry's settings, so that all keys are masked."""
    worktree: WorktreeRecord | None = None
    """The worktree that the workspace is in, if `--worktree` made it."""
    provider_additions: tuple[ProviderDefinition, ...] = ()
    """The entries of `customProviders` that add to a built-in provider. `settings` lacks them."""

    @property
    def model_is_from_workspace(self) -> bool:
        """Whether the workspace's file set `model`, which then must not select the provider."""
        return self.sources.get("model") == "workspace"

    def is_given_for_this_run(self, key: str) -> bool:
        """Whether a flag, a variable or an argument, rather than a file, set the dotted `key`."""
        return self.sources.get(key) in ("env", "flag")

    @property
    def session_folder(self) -> Path:
        """The folder of session logs: `sessionDir`, or else the default in the state folder."""
        chosen = self.settings.session_dir
        return resolve_path(chosen) if chosen else self.home.state / "sessions"


def load(
    workspace: StrPath = ".",
    config_path: StrPath | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    apply_workspaces: bool = True,
    scratch_home: Path | None = None,
) -> Config:
    """Read and merge every layer of configuration. Raises ConfigError if one is invalid.

    From the lowest precedence to the highest, the layers are the user's file, the workspace's file,
    the user's entry of `workspaces` for it, `config_path`, the environment and `overrides`. In
    a worktree of Soba's, the entries for the checkouts that it was made from come before its own.
    With a `scratch_home`, the user's own files and the environment are left out.
    """
    home = HomePaths(scratch_home, scratch_home) if scratch_home else find_home()
    root = require_folder(workspace, "The workspace")
    layers = [_file_layer("user", home.config_file)]
    files = [home.config_file, *([resolve_path(config_path)] if config_path else [])]
    local = root / ".soba" / "config.json"
    if resolve_path(local) not in map(resolve_path, files) and root != resolve_path("~"):
        layers.append(_workspace_layer(local))
    if config_path:
        if not os.path.exists(named := Path(os.path.expanduser(config_path))):
            raise ConfigError(f"The configuration file {named} does not exist.")
        layers.append(_file_layer("config", named))
    if not scratch_home:
        layers.append(_environment_layer())
    layers.append(_flag_layer(overrides or {}))
    entries = [entry for layer in layers for entry in layer.values.get("workspaces", {}).values()]
    written = [*entries, *(layer.values for layer in layers)] if entries else []
    unmerged = tuple(msgspec.convert(values, Settings) for values in written)
    replaced = frozenset(
        key
        for layer in layers
        if layer.source in ("config", "env", "flag")
        for key, _ in flatten(layer.values)
    )
    worktree = find_worktree(home, root)
    folders = [*(worktree.origins(root) if worktree else ()), root]
    if entries and apply_workspaces:
        layers = _with_workspace_entries(layers, folders)

    given_keys = tuple(filter(None, (layer.values.get("apiKey") for layer in layers)))
    correct_case_of_ids(layers)
    bind_to_providers(layers)
    values, sources = merge_layers(layers)
    warnings = [warning for layer in layers for warning in layer.warnings]
    if entries and apply_workspaces:
        warnings += _warn_of_lost_restrictions(values, folders)
        if worktree and not os.path.isdir(main := worktree.checkouts[0]):
            warnings.append(f"{main} is gone, so its `workspaces` settings do not apply here.")
    ceiling = 1000 * values.get("bashMaxTimeoutSeconds", Settings().bash_max_timeout_seconds)
    timeout = "limits.commandTimeoutMs"
    if sources.get(timeout) == "workspace" and values["limits"]["commandTimeoutMs"] > ceiling:
        assign(values, timeout, ceiling)
        warnings.append(
            f"{local}: `{timeout}` exceeds `bashMaxTimeoutSeconds`, so it is {ceiling}."
        )
    settings, additions = split_additions(msgspec.convert(values, Settings))
    if settings.acp_agents:
        from soba.config.acp_agents import require_distinct_ids

        require_distinct_ids(settings)
    return Config(
        settings=settings,
        sources=sources,
        home=home,
        workspace=root,
        files=tuple(map(resolve_path, files)),
        given_keys=given_keys,
        warnings=tuple(warnings),
        given_file=named.absolute() if config_path else None,
        replaced_user_keys=replaced,
        unmerged_settings=unmerged,
        worktree=worktree,
        provider_additions=additions,
    )


def with_saved_answers(config: Config) -> Config:
    """Add to `config` the prefixes and hosts that have been saved since it was loaded."""
    try:
        saved = load(config.workspace, config.given_file).settings
    except ConfigError:
        return config
    own = config.settings
    prefixes = dict.fromkeys((*own.allow_sandboxed_commands, *saved.allow_sandboxed_commands))
    hosts = dict.fromkeys((*own.network.allow, *saved.network.allow))
    network = replace(own.network, allow=tuple(hosts))
    settings = replace(own, allow_sandboxed_commands=tuple(prefixes), network=network)
    return replace(config, settings=settings)


def require_folder(path: StrPath, role: str) -> Path:
    """Resolve `path`, or raise a ConfigError that calls it `role` if it is not a folder."""
    try:
        folder = resolve_path(path)
    except FileNotFoundError as error:
        raise ConfigError("The current folder has been deleted.") from error
    if not os.path.isdir(folder):
        raise ConfigError(f"{role} {folder} is not a folder.")
    return folder


def _file_layer(source: SettingSource, path: Path) -> ConfigLayer:
    written = read_json_object(path) or {}
    return ConfigLayer(source, *validate_settings(written, str(path)), "provider" not in written)


def _workspace_layer(path: Path) -> ConfigLayer:
    """Read the workspace's file, which is untrusted and so may set only a few keys."""
    # A repository can link this name to a device, which would never finish being read.
    if os.path.exists(path) and not os.path.isfile(path):
        raise ConfigError(f"{path} is not a regular file.")
    written = read_json_object(path) or {}
    if forbidden := [f"`{key}`" for key in written if key not in _WORKSPACE_KEYS]:
        raise ConfigError(
            f"{path}: a workspace may set only `model` and `limits`, not {', '.join(forbidden)}. "
            "Move what you trust to your own configuration."
        )
    return ConfigLayer("workspace", *validate_settings(written, str(path)))


def _with_workspace_entries(
    layers: list[ConfigLayer], folders: Sequence[Path]
) -> list[ConfigLayer]:
    """Add a layer for each entry of `workspaces` for one of `folders`, above the one with it."""
    added = []
    for layer in layers:
        entries = layer.values.get("workspaces", {})
        source: SettingSource = "workspaces" if layer.source == "user" else layer.source
        for key in (key for folder in folders for key in keys_for(entries, folder)):
            added.append(ConfigLayer(source, copy.deepcopy(entries[key]), [], adds=True))
    return sorted([*layers, *added], key=lambda layer: get_args(SettingSource).index(layer.source))


def _warn_of_lost_restrictions(values: dict[str, Any], folders: Sequence[Path]) -> Iterator[str]:
    """Warn of each entry for a folder above `folders` whose restrictions do not hold here."""
    entries = values.get("workspaces", {})
    own = [entries[key] for folder in folders for key in keys_for(entries, folder)]
    for key in dict.fromkeys(key for folder in folders for key in keys_above(entries, folder)):
        lost = [
            f"`{name}`"
            for name in ("denyPaths", "denyCommands", "permissions", "hooks")
            if entries[key].get(name)
            and entries[key][name] != values.get(name)
            and not any(name in entry for entry in own)
        ]
        if lost:
            yield (
                f"Your `workspaces` entry for {key} does not apply in a subfolder, so this session "
                f"lacks its {', '.join(lost)}. Start Soba there, or run here: "
                "soba config set --here KEY VALUE"
            )


def _environment_layer() -> ConfigLayer:
    values: dict[str, Any] = {}
    for option in OPTIONS:
        if text := env_value(option.variable):
            single: dict[str, Any] = {}
            assign(single, option.key, parse_setting(option.key, text))
            values |= validate_settings(single, str(option.variable))[0]
    return ConfigLayer("env", values, [])


def _flag_layer(overrides: Mapping[str, Any]) -> ConfigLayer:
    values: dict[str, Any] = {}
    for key, value in flatten(dict(overrides)):
        assign(values, str(key), os.fspath(value) if isinstance(value, os.PathLike) else value)
    return ConfigLayer("flag", *validate_settings(values, "overrides"))
