"""A prompt cell (text, chat messages or token ids) as token ids."""

from typing import Any

from tailrace.errors import InputError


def checked(cell: Any) -> str | list[Any]:
    """The prompt that a cell holds."""
    if not isinstance(cell, str | list | None):
        raise InputError(f"a prompt must be text, chat messages or token ids, not {cell!r:.60}")
    if not cell or (isinstance(cell, str) and cell.isspace()):
        raise InputError("the prompt is empty")
    if isinstance(cell, str) or all(type(token) is int for token in cell):
        return cell
    for message in cell:
        if not (isinstance(message, dict) and "role" in message and "content" in message):
            raise InputError(f"a chat message needs `role` and `content`, not {message!r:.60}")
    # A last assistant message is the answer, which the model must not see.
    messages = cell[:-1] if cell[-1]["role"] == "assistant" else cell
    if not messages:
        raise InputError("the chat holds only an answer")
    return messages


def encode(prompt: str | list[Any], tokenizer: Any, chat: bool) -> list[int]:
    if isinstance(prompt, str):
        templated = prompt.startswith(tuple(tokenizer.all_special_tokens))
        if templated or not (chat and tokenizer.chat_template):
            return list(tokenizer(prompt, add_special_tokens=not templated, verbose=False)["input_ids"])
        prompt = [{"role": "user", "content": prompt}]
    if not tokenizer.chat_template:
        raise InputError("the prompt is chat messages, but the tokenizer has no chat template")
    try:
        text = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # a template is a program, and may raise anything
        raise InputError(f"the chat template refused the prompt: {error}") from error
    # The template writes the start token itself.
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
