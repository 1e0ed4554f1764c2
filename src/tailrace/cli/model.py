"""What can be known of a model before an engine starts."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tailrace.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Model(NamedTuple):
    name: str
    tokenizer: "PreTrainedTokenizerBase"
    context: int | None
    vocabulary: int | None

    def may_be(self, held: str | None) -> bool:
        """Whether an engine's weights could be these. A folder of the hub's cache has the name inside its path."""
        return not held or Path(self.name).name in held or Path(held).name in self.name


def look_up(name: str) -> Model:
    """Read the model's config and tokenizer, and none of its weights."""
    from transformers import AutoConfig, AutoTokenizer

    for library in ("transformers", "huggingface_hub"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False).get_text_config()
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub and transformers raise many kinds
        what = (
            "cannot load the folder" if Path(name).is_dir() else "no such folder, and the hub cannot supply"
        )
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"unknown model: {what} {name!r}: {cause:.200}") from None
    context, vocabulary = (getattr(config, key, None) for key in ("max_position_embeddings", "vocab_size"))
    return Model(name, tokenizer, context, vocabulary)
