"""Finding a session's sub-agents. Nothing is parsed or imported unless there are definitions."""

import os

from soba.config.home import HomePaths, scratch_home_of
from soba.sandbox.workspace import Workspace
from soba.session.markdown_files import project_roots
from soba.session.subagents.definitions import BUILT_IN, SubagentCatalogue

PROJECT_ROOTS = (".soba/agents", ".claude/agents")


def find_subagents(home: HomePaths, workspace: Workspace) -> SubagentCatalogue:
    """Read the definitions as they are now. A run from a hub gets none of the owner's."""
    is_users = not (workspace.confined or scratch_home_of(home.config))
    users_root = home.agents if is_users and os.path.isdir(home.agents) else None
    roots = list(project_roots(workspace, *PROJECT_ROOTS))
    if not (users_root or roots):
        return SubagentCatalogue(BUILT_IN)
    from soba.session.subagents.definition_files import read_definitions

    return read_definitions(users_root, roots, workspace)
