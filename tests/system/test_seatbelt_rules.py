"""The rules that Seatbelt is given. Only macOS can show that it enforces them."""

import re

from soba.config.loader import load
from soba.sandbox.guarded_paths import guarded_workspace
from soba.sandbox.profile import profile_for
from soba.sandbox.seatbelt import Seatbelt
from support.authority import link_dotfiles


def rules_for(root, temp):
    """The rules in order, with each parameter replaced by its path."""
    workspace = guarded_workspace(load(root), temp, (), (), confined=False)
    with Seatbelt().launch_spec(profile_for(workspace), ["true"]) as launch:
        _, _, text, *parameters, _ = launch.argv
    paths = dict(parameter.removeprefix("-D").split("=", 1) for parameter in parameters)
    return re.sub(r'\(param "(\w+)"\)', lambda found: paths[found[1]], text).split("\n")


def test_missing_paths_and_the_way_to_them_are_denied(home, workspace, tmp_path):
    link_dotfiles(home, {".soba": "soba"})
    rules = rules_for(home, tmp_path / "tmp")
    later = rules[rules.index(f"(allow file-read* file-write* (subpath {home}))") :]
    for name in (".config", ".config/soba", ".local/state", ".soba", "dotfiles", ".agents"):
        assert f"(deny file-write-create file-write-unlink (literal {home / name}))" in later
    for name in (".config/soba", "dotfiles/soba", ".claude.json"):
        assert f"(deny file-read-data file-read-xattr file-write* (subpath {home / name}))" in later
    assert any(f"(deny file-write* (subpath {home}/.agents/skills))" in rule for rule in later)
    assert not any("file-write-create" in rule for rule in rules_for(workspace, tmp_path / "tmp"))
