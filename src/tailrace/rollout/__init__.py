"""Prompts to scored samples on a pool of engines.

Every prompt is delivered once, filtered or failed with a reason. Which groups form a batch never depends on the
engines' speed. None of the user's code runs on the engines' loop, so a deadline holds whatever that code does.

One prompt passes through `api`, `session`, `sources`, `core`, `runtime`, `chain`, `scores` and `assemble`.
With an agent, `agent`, `episode` and `transcript` come between the scheduler and the turns.
docs/architecture.md follows it, and maps the other files.
"""

from typing import TYPE_CHECKING

from tailrace import _lazy
from tailrace.rollout.engine import Sampling

if TYPE_CHECKING:
    from tailrace.rollout.api import Rollout
    from tailrace.rollout.curriculum import Curriculum
    from tailrace.rollout.episode import Episode
    from tailrace.rollout.scorer import Scorer
    from tailrace.rollout.scores import rewards_differ
    from tailrace.rollout.transcript import Limits
else:
    __getattr__ = _lazy.exports(
        __name__,
        {
            "Curriculum": "curriculum",
            "Episode": "episode",
            "Limits": "transcript",
            "Rollout": "api",
            "Scorer": "scorer",
            "rewards_differ": "scores",
        },
    )

__all__ = ["Curriculum", "Episode", "Limits", "Rollout", "Sampling", "Scorer", "rewards_differ"]
