"""An agent that calls functions until the model answers."""

import asyncio
import contextlib
import inspect
import json
import typing
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import msgspec

from tailrace._dynamic import Row
from tailrace.agents.calling import call
from tailrace.errors import InputError, LimitError

if TYPE_CHECKING:
    from tailrace.rollout import Episode

Tool = Callable[..., object]
_Prepared = Callable[[], Awaitable[object]] | str  # a call that is ready to run, or what is wrong with it


def tools(functions: Sequence[Tool]) -> Callable[["Episode", Row], Awaitable[Row]]:
    """An agent that offers the model these functions, and runs its calls until it answers without one.

        tr.Rollout(engines, tokenizer=tokenizer, agent=tr.agents.tools([add, search]))

    Their signatures and docstrings describe them to the model. A call to an unknown function, or with wrong
    arguments, is the model's mistake: it is told so, and the episode is scored. One that cannot be parsed ends
    it. An exception from a function fails the group. The reward is left to `score`, which gets the columns
    `final_answer` (the text of the last message, or "" after a spent limit), `tool_calls` and `bad_calls`.
    """
    if not isinstance(functions, Sequence) or not functions or not all(map(callable, functions)):
        raise InputError(f"tools takes a list of one or more functions, not {functions!r:.80}")
    by_name = {getattr(function, "__name__", "<lambda>"): function for function in functions}
    if len(by_name) < len(functions) or "<lambda>" in by_name:
        raise InputError(f"each tool needs a name of its own, as `def` gives; these have {list(by_name)}")
    offered = list(functions)

    async def agent(episode: "Episode", row: Row) -> Row:
        messages, columns = list(episode.messages), episode.columns  # its columns are kept if a tool hangs
        columns.update(final_answer="", tool_calls=0, bad_calls=0)
        with contextlib.suppress(LimitError):  # the episode is then scored as it stands, with these columns
            while calls := (reply := await episode.chat(messages, tools=offered)).get("tool_calls"):
                runs = [_prepared(by_name, one["function"]) for one in calls]
                columns["tool_calls"] += len(runs)
                columns["bad_calls"] += sum(isinstance(run, str) for run in runs)
                messages.append(reply)
                for one, result in zip(calls, await _results(runs), strict=True):
                    answers = {"tool_call_id": one["id"], "name": one["function"]["name"]}
                    messages.append({"role": "tool", **answers, "content": result})
            columns["final_answer"] = reply.get("content") or ""
            columns["bad_calls"] += len(reply.get("invalid_tool_calls", ()))
        return dict(columns)

    return agent


def _prepared(by_name: Mapping[str, Tool], wanted: Row) -> _Prepared:
    name, arguments = wanted["name"], dict(wanted["arguments"])
    if (function := by_name.get(name)) is None:
        return f"Error: there is no tool named {name}. The tools are {', '.join(by_name)}."
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError as error:
        return f"Error: {error}."
    # Types are checked here, or a wrong type would crash the function and pass for the tool's own fault.
    for key, kind in typing.get_type_hints(function).items():
        if key in arguments:
            try:
                arguments[key] = msgspec.convert(arguments[key], kind, strict=False)
            except msgspec.ValidationError as error:
                return f"Error in the argument {key}: {error}."
    return lambda: call(function, **arguments)


async def _results(runs: Sequence[_Prepared]) -> list[str]:
    """Parallel calls run side by side. If one raises, the others are cancelled."""

    async def text(run: _Prepared) -> str:
        result = run if isinstance(run, str) else await run()
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)

    if len(runs) == 1:
        return [await text(runs[0])]
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(text(run)) for run in runs]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
