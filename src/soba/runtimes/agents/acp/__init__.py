"""The driver that runs any agent which speaks the Agent Client Protocol (ACP)."""

from soba.runtimes.agents.acp.factory import AcpAgentFactory

FACTORY = AcpAgentFactory()
