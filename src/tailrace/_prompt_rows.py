"""What `Prompts` and a rollout share. It is here because neither of their packages may import the other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from tailrace._dynamic import Row


@dataclass(frozen=True)
class ChatPrompt:
    """A prompt as the chat template gets it. `prefill` is the text that follows the template's own.

    `templated` is false where the row's `prompt_ids` are plain text, and so not the tokens of this chat.
    """

    messages: list[Row]
    tools: Sequence[Row] = ()
    template_kwargs: Mapping[str, object] = field(default_factory=dict)
    prefill: str = ""
    templated: bool = True


@runtime_checkable
class PromptRows(Protocol):
    """Prompts that know where they came from, and what to do when one is too long."""

    def __tailrace_row__(self, index: int, context: int | None) -> Row:
        """A row for engines of this context. Its `prompt_ids` are None if it is skipped."""

    def __tailrace_chat__(self, index: int) -> ChatPrompt | None:
        """A row's prompt for an episode, or None if it is token ids."""


def beside(own: Row, others: Row) -> Row:
    """tailrace's `own` columns, then a prompt's. If both have `reward`, the prompt's becomes `prompt_reward`."""
    columns = dict(own)
    for name, column in others.items():
        if name in own:
            while name in columns or name in others:
                name = f"prompt_{name}"
        columns[name] = column
    return columns
