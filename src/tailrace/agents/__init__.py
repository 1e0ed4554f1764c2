"""Ready-made agents. They use only the public `Episode`, so each is also an example to copy.

The model's mistakes are scored, the user's exceptions fail the group, and a plain function blocks no other episode.
`tool_calls` and `environments` are the two agents, and `calling` runs the user's functions for both.
"""

from tailrace.agents.environments import environment
from tailrace.agents.tool_calls import tools

__all__ = ["environment", "tools"]
