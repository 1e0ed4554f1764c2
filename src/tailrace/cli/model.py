"""What can be known of a model before an engine starts."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from tailrace.errors import InputError


class Model(NamedTuple):
    tokenizer: Any
    context: int | None
    vocabulary: int | None


def look_up(name: str) -> Model:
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
    return Model(
        tokenizer, getattr(config, "max_position_embeddings", None), getattr(config, "vocab_size", None)
    )
