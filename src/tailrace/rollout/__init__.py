"""Prompts to scored samples on a pool of engines.

Every prompt is delivered once, filtered or failed with a reason. Which groups form a batch never depends on the
engines' speed. None of the user's code runs on the engines' loop, so a deadline holds whatever that code does.

Three kinds of thread meet here: the user's, which calls and waits; the engines' loop, which owns all the state; and
those that run the user's functions. To follow one prompt, read:

- `engine`: what an engine must offer. `core/`: the scheduler, which does no I/O.
- `api` and `control`: `Rollout`, with its checks in `options`. `handover` and `stream`: the wait for a batch.
- `session`: one call's groups. `sources`, `mixtures`, `order` and `curriculum`: which prompt each group has.
- `runtime`: carries out the scheduler's commands. `chain`: a sample's tokens. `pool`: the engines' health.
- `scores` and `scorer/`: rewards. `assemble`: the rows of a batch. `accounts` and `meter`: its metrics.
- `state`: what a restart needs. `weights`, `updates` and `drift`: new weights.
- With an agent: `episode` (its API), `agent` (running it), `transcript` (its rows), `chat/` and `endpoint/`.
- The plumbing: `loop`, `virtual` (simulated time), `threads` and `coroutines` (where the user's code runs).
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
