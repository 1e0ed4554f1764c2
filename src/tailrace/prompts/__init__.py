"""Prompt files, read as rows and tokenized as they are used."""

from tailrace.prompts.reader import Prompts, read_prompts

__all__ = ["Prompts", "read_prompts"]
