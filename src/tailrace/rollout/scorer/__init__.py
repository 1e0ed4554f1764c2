"""A user's reward function, in processes that can be killed.

A sample that hangs, crashes or leaks costs no other sample its score, and no process outlives the driver.

In the driver, `api` checks the user's arguments, `pool` takes groups from any thread, `groups` applies retries and
`on_timeout`, and `dispatch` gives each sample to a `process`, in the messages of `protocol`. Each process is a
`supervisor`, which forks a `worker` or `async_worker` and watches it. `results` turns what the function returned or
raised into an answer. Those processes import this package too, so nothing here may import torch.
"""

from tailrace.rollout.scorer.api import Scorer, pool_of, samples_of
from tailrace.rollout.scorer.groups import Scored
from tailrace.rollout.scorer.pool import Pool

__all__ = ["Pool", "Scored", "Scorer", "pool_of", "samples_of"]
