"""An agent that plays an environment in text."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from tailrace._checks import function
from tailrace._dynamic import Row
from tailrace.agents.calling import OneThread
from tailrace.errors import InputError, LimitError

if TYPE_CHECKING:
    from tailrace.rollout import Episode


def environment(
    make: Callable[[Row], object], *, role: str = "user"
) -> Callable[["Episode", Row], Awaitable[float | None]]:
    """An agent that plays `make(row)`, in Gymnasium's manner, and returns the sum of its rewards.

        tr.Rollout(engines, tokenizer=tokenizer, agent=tr.agents.environment(lambda row: Wordle(row["word"])))

    `reset()` gives `(observation, info)`, and the observation follows the prompt unless it is empty. `step(text)`
    gives `(observation, reward, terminated, truncated, info)`. Later observations come as messages from `role`.
    Each method may be async, and `close()`, if there is one, is called on every way out. The plain ones share a
    thread. An episode that spends a limit is left to `score` or `limits.reward`.
    """
    function("environment's argument", make, "a function that makes one from a row")

    async def agent(episode: "Episode", row: Row) -> float | None:
        with closing(OneThread()) as thread, suppress(LimitError):
            making = asyncio.create_task(thread.call(make, row))
            try:
                return await _play(episode, await asyncio.shield(making), thread, role)
            finally:
                # A plain `make` cannot be cancelled, so its environment is awaited and closed.
                if inspect.iscoroutinefunction(make):
                    making.cancel()
                if hasattr(env := await making, "close"):
                    await thread.call(env.close)
        return None

    return agent


async def _play(episode: "Episode", env: Any, thread: OneThread, role: str) -> float:
    messages, total, done = list(episode.messages), 0.0, False
    first = await thread.call(env.reset)
    if text := _text(first[0] if isinstance(first, tuple) else first):
        if messages and messages[-1]["role"] == "user":  # many templates refuse two user messages in a row
            text = messages.pop()["content"] + "\n\n" + text
        messages.append({"role": "user", "content": text})
    while not done:
        reply = await episode.chat(messages)
        step = await thread.call(env.step, reply["content"] or "")
        if not isinstance(step, tuple | list) or len(step) not in (4, 5):
            wanted = "(observation, reward, terminated, truncated, info)"
            raise InputError(f"step must give {wanted}, not {step!r:.80}")
        total, done = total + float(step[1]), any(step[2:-1])
        messages += [reply, {"role": role, "content": _text(step[0])}]
    return total


def _text(observation: object) -> str:
    return "" if observation is None else str(observation)
