"""The permissions of a sub-agent that may change nothing, while its session may."""

from soba.config.settings import Mode
from soba.policy.modes import PermissionLevel, ReadOnlyPurpose
from soba.policy.permissions import Permissions


class ReadOnlyPermissions(Permissions):
    """A session's permissions, narrowed to reading. They follow its mode and its approvals.

    Its commands get a private network of their own, as the session's has its services in it.
    """

    def __init__(self, session: Permissions) -> None:
        vars(self).update(vars(session))
        self.command_view = session.command_view.with_own_network()
        self._session = session

    @property
    def mode(self) -> Mode:  # type: ignore[override]
        """The session's mode, which still says whether to ask first."""
        return self._session.mode

    @property
    def read_only_for(self) -> ReadOnlyPurpose:
        """Why nothing may be changed."""
        return "review" if self._session.reviewing else "explore"

    @property
    def chosen_level(self) -> PermissionLevel:
        """The same as `level`, which never widens, so that no editing tool need be offered."""
        return self.level
