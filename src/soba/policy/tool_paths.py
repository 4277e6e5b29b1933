"""Which file a path means to Soba's own file tools: the one that it means to a command."""

import os
from pathlib import Path

from soba.core.errors import ToolError, ToolRefused
from soba.policy.modes import PermissionLevel
from soba.policy.system_folders import SystemFolders
from soba.sandbox.command_view import CommandView
from soba.sandbox.profile import parents
from soba.sandbox.workspace import Workspace, hidden_path_message

_MAX_LINKS = 40


class ToolPathResolver:
    """Resolves the model's paths one name at a time, as the kernel would for a command.

    `os.path.realpath` will not do: a link may lead into a /tmp that the sandbox replaces, or pass
    through a closed folder and out again, as /proc/self/cwd does.
    """

    def __init__(self, workspace: Workspace, view: CommandView | None) -> None:
        """`view` is None if the session has no sandboxed shell to agree with."""
        self._workspace = workspace
        self._view = view
        self._system = SystemFolders(workspace)
        folders = (*workspace.folders, *workspace.extra_readable)
        self._above_folders = {above for folder in folders for above in parents(str(folder))}

    def locate(self, path: str, level: PermissionLevel, shown: str) -> Path:
        """Resolve `path` against the workspace, without checking the mode's access to its end.

        Raises ToolError, which calls the path `shown`, if it leads into a system folder, to a
        private file, through a private link or one in a hidden folder, or round in a loop.
        """
        waiting = self._workspace.absolute(path).split("/")[::-1]
        here, links = "", 0
        while waiting:
            if (name := waiting.pop()) == "..":
                here = here.rpartition("/")[0]
            elif name not in ("", "."):
                step = f"{here}/{name}"
                if not (link := self._link_at(step, level, shown)):
                    here = step
                elif (links := links + 1) > _MAX_LINKS:
                    raise ToolError(f"{shown} is a loop of symbolic links.")
                else:
                    waiting += link.split("/")[::-1]
                    here = "" if link.startswith("/") else here
        self._refuse_system_folder(here, shown)
        return self._workspace.refuse_private(Path(self._host_path(here or "/", level)), shown)

    def closed_below(self, folder: Path, level: PermissionLevel) -> list[Path]:
        """List the paths that a walk of a resolved `folder` must leave out, relative to it."""
        closed = [Path(prefix) for prefix in self._system.prefixes]
        if not folder.name and self._host_path("/tmp", level) != "/tmp":
            closed.append(Path("/tmp"))
        below = [path.relative_to(folder) for path in closed if folder in path.parents]
        return below + (self._workspace.hidden_below(folder) if level.restricted else [])

    def _link_at(self, step: str, level: PermissionLevel, shown: str) -> str:
        """The text of the symbolic link at `step`, or an empty string if it is no link."""
        if step in self._above_folders:
            return ""
        self._refuse_system_folder(step, shown)
        try:
            link = os.readlink(real := self._host_path(step, level))
        except OSError:
            return ""
        self._workspace.refuse_private(Path(real), shown)
        if level.restricted and self._workspace.is_hidden(Path(real)):
            raise ToolRefused(hidden_path_message(shown))
        return link

    def _refuse_system_folder(self, step: str, shown: str) -> None:
        if folder := self._system.holding(step):
            raise ToolRefused(f"{shown} leads into {folder}, which the file tools never open.")

    def _host_path(self, step: str, level: PermissionLevel) -> str:
        if self._view and level.restricted:
            return self._view.host_path(step, read_only=not level.can_write)
        return step
