"""Cells as conversations: a prompt's chat messages, and an episode's `segments`."""

import sys
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TypedDict, TypeGuard

from tailrace.prompts.guessing import PROMPT_COLUMNS
from tailrace.prompts.text import column_key
from tailrace.runs.report.text import cut

MAX_PARTS = 24  # of an episode
MAX_CHARACTERS = 800  # of a part
SHORTEST_PROMPT = 16  # characters, for a column of another name to pass for the prompt; an answer is shorter


class Segment(TypedDict):
    text: str
    trained: bool


class Part(NamedTuple):
    kind: Literal["input", "trained", "masked", "gap"]
    label: str
    text: str


class Message(NamedTuple):
    role: str  # empty for a prompt that is plain text
    text: str


def prompt_column(names: Iterable[str]) -> str | None:
    """The column that holds a prompt's text, as `read_prompts` would guess it."""
    by_key = {column_key(name): name for name in names if name != "prompt_ids"}
    return next((by_key[key] for key in PROMPT_COLUMNS if key in by_key), None)


def messages(cell: object) -> list[Message]:
    """A prompt's cell as messages, whether it holds text, OpenAI's messages or ShareGPT's."""
    if isinstance(cell, dict):  # a request, as NeMo Gym and OpenAI's batch files have
        cell = cell.get("input") or cell.get("messages") or cell
    for role, content in (("role", "content"), ("from", "value")):
        if isinstance(cell, list) and cell and all(isinstance(one, dict) and content in one for one in cell):
            return [Message(str(one.get(role)), _text(one[content])) for one in cell]
    return [] if cell is None else [Message("", _text(cell))]


def question(prompt: Iterable[Message]) -> str:
    """What a prompt asks: its text without the system's messages."""
    return "\n".join(one.text.strip() for one in prompt if one.role not in ("system", "developer"))


def is_segments(cell: object) -> TypeGuard[list[Segment]]:
    return (
        isinstance(cell, list)
        and bool(cell)
        and all(isinstance(one, dict) and one.keys() == {"text", "trained"} for one in cell)
    )


def parts(chains: Sequence[Sequence[Segment]]) -> list[Part]:
    """An episode, given the segments of each of its rows. A long one loses its middle."""
    found: list[Part] = []
    for number, (given, *segments) in enumerate(chains):
        found.append(Part("input", f"chain {number}" if number else "input", given["text"]))
        for segment in segments:
            kind: Literal["trained", "masked"] = "trained" if segment["trained"] else "masked"
            found.append(Part(kind, kind, segment["text"]))
    if len(found) > MAX_PARTS + 1:
        gap = Part("gap", "", f"[… {len(found) - MAX_PARTS:,} parts left out …]")
        found[MAX_PARTS // 2 : -MAX_PARTS // 2] = [gap]
    return [part._replace(text=cut(part.text, MAX_CHARACTERS)) for part in found]


def _text(content: object) -> str:
    if isinstance(content, list) and content and all(isinstance(one, dict) for one in content):
        return "".join(_text(one.get("text") or one) for one in content)  # OpenAI's parts of a message
    return cut(content, sys.maxsize)
