"""Checks of a rollout's arguments."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace
from threading import TIMEOUT_MAX
from typing import NamedTuple

from tailrace._checks import function, instance_of, real_number
from tailrace._dynamic import Row
from tailrace.errors import InputError
from tailrace.rollout.agent import Agent, Agents
from tailrace.rollout.chain import Tokenizer
from tailrace.rollout.chat import ChatFormat
from tailrace.rollout.core.records import Prompt
from tailrace.rollout.endpoint import Endpoint
from tailrace.rollout.engine import Sampling, checked_sampling
from tailrace.rollout.pool import Pool
from tailrace.rollout.sources import Source
from tailrace.rollout.transcript import Limits

RowSampling = Callable[[Row], Sampling | None]


class Samplings(NamedTuple):
    shared: Sampling  # of every row that has none of its own
    by_row: RowSampling | None = None  # the user's function, which may return None


def checked_agents(
    agent: Agent | None,
    limits: Limits | None,
    tokenizer: Tokenizer | None,
    tool_format: str | Mapping[str, object] | None,
    endpoint: str | None,
) -> Agents | None:
    if agent is None:
        if (limits, tool_format, endpoint) != (None, None, None):
            raise InputError("limits, tool_format and endpoint are for episodes: give the Rollout an `agent`")
        return None
    function("agent", agent, "a function of an episode and a row")
    limits = Limits() if limits is None else instance_of("limits", limits, Limits)
    chat = None if tokenizer is None else ChatFormat(tokenizer, tool_format)
    places = asyncio.Semaphore(limits.episodes)
    return Agents(agent=agent, limits=limits, format=chat, endpoint=Endpoint(endpoint), places=places)


def checked_samplings(
    sampling: Sampling | RowSampling | None, default: Samplings, tokenizer: Tokenizer | None
) -> Samplings:
    if sampling is None:
        return default
    if callable(sampling) and not isinstance(sampling, type):
        return Samplings(default.shared, sampling)
    return Samplings(checked_sampling(sampling, default.shared, tokenizer is not None))


def row_reader(source: Source, samplings: Samplings, pool: Pool, decodes: bool) -> Callable[[int], Prompt]:
    """Reads a prompt by its row, with the sampling that the user's function gives it."""
    if (by_row := samplings.by_row) is None:
        return source.prompt

    def read(row: int) -> Prompt:
        if (prompt := source.prompt(row)).skipped:
            return prompt
        own = checked_sampling(by_row(source.row(prompt)), samplings.shared, decodes)
        if (kind := pool.logprobs(own)) != (usual := pool.logprobs(samplings.shared)):
            raise InputError(
                f"under {own}, the engines' logprobs would be {kind}, and the batch's are {usual}: "
                "give the Rollout a sampling with this temperature, top_p and top_k"
            )
        return replace(prompt, sampling=own)

    return read


def check_options(timeout: float | None, **functions: object) -> None:
    if timeout is not None:
        real_number("timeout", timeout, 0, TIMEOUT_MAX)
    for name, given in functions.items():
        function(name, given, "a function of a group's Batch", optional=True)
