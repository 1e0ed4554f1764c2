"""Checks of a rollout's arguments."""

import asyncio
from collections.abc import Mapping
from threading import TIMEOUT_MAX
from typing import Any

from tailrace._checks import real_number
from tailrace.errors import InputError
from tailrace.rollout.agent import Agent, Agents
from tailrace.rollout.chain import Tokenizer
from tailrace.rollout.chat import ChatFormat
from tailrace.rollout.endpoint import Endpoint
from tailrace.rollout.episode import Setting
from tailrace.rollout.transcript import Limits


def checked_agents(
    agent: Agent | None,
    limits: Limits | None,
    tokenizer: Tokenizer | None,
    tool_format: str | Mapping[str, Any] | None,
    endpoint: str | None,
) -> Agents | None:
    if agent is None:
        if (limits, tool_format, endpoint) != (None, None, None):
            raise InputError("limits, tool_format and endpoint are for episodes: give the Rollout an `agent`")
        return None
    if not callable(agent):
        raise InputError(f"agent must be a function of an episode and a row, not {agent!r:.80}")
    if not isinstance(limits := Limits() if limits is None else limits, Limits):
        raise InputError(f"limits must be a Limits, not {limits!r:.80}")
    chat = None if tokenizer is None else ChatFormat(tokenizer, tool_format)
    setting = Setting(tokenizer=tokenizer, format=chat, endpoint=Endpoint(endpoint))
    return Agents(agent=agent, limits=limits, setting=setting, places=asyncio.Semaphore(limits.episodes))


def check_options(timeout: float | None, **functions: object) -> None:
    if timeout is not None:
        real_number("timeout", timeout, 0, TIMEOUT_MAX)
    for name, function in functions.items():
        if not (function is None or callable(function)):
            raise InputError(f"{name} must be a function of a group's Batch, not {function!r:.80}")
