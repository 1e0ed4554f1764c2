"""An HTTP server in OpenAI's protocols, through which any client takes the turns of an episode.

A key opens one episode, and only while that runs. A request that is retried is sampled once.

`server` has the address, the thread and the keys, `routes` the HTTP, and `turns` what each key has asked for.
`completions` and `responses` are the two protocols, `bodies` what they share, and `errors` their errors.
"""

from tailrace.rollout.endpoint.server import Endpoint
from tailrace.rollout.endpoint.turns import Chat, Query, Reply

__all__ = ["Chat", "Endpoint", "Query", "Reply"]
