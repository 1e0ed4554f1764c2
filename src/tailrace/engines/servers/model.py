"""What the driver knows of a server's model. No route tells its tensors' names, so they come from its config."""

import asyncio
import logging
import re
from contextlib import suppress
from pathlib import Path

from tailrace.errors import InputError
from tailrace.weights import Outline, Weights, folder_config, weight_files

log = logging.getLogger("tailrace")

MERGE = "merge it into the model, and send `copy.deepcopy(model).merge_and_unload()`"
_PLAIN_LORA = re.compile(r"(?!.*\blm_head\.).*\.lora_[AB]\.weight")


class Model:
    """`name` is a folder or a name on the hub. Only what is on this machine is read."""

    def __init__(self, name: str) -> None:
        self.name, self._folder = name, _folder_of(name)
        self.config = (self._folder and folder_config(self._folder)) or {}
        self._outline: Outline | None = None
        self._warned = False

    @property
    def vocabulary(self) -> int | None:
        size = self._setting("vocab_size")
        return size if isinstance(size, int) else None

    @property
    def tied(self) -> bool:
        return bool(self._setting("tie_word_embeddings"))

    async def check(self, source: Path | Weights) -> None:
        """Raise `InputError` unless it is all of this model, or an adapter for it."""
        await asyncio.to_thread(self._check, source)

    def _check(self, source: Path | Weights) -> None:
        if isinstance(source, Weights) and source.adapter:
            if odd := [name for name in source.specs if not _PLAIN_LORA.fullmatch(name)]:
                raise InputError(f"a server takes plain LoRA, and this adapter has {odd[0]}: {MERGE}")
        elif isinstance(source, Path):
            if not any(any(source.glob(pattern)) for pattern in ("*.safetensors", "*.bin")):
                raise InputError(f"there are no weights in {str(source)!r}, which the server must see too")
            if any(source.glob("*.safetensors")):
                weight_files(source)  # which refuses two saves, and an adapter alone
        if self._outline is None and self._folder is not None:
            self._outline, self._folder = _outline_of(self._folder), None
        # Without the server's config, that of the new weights still shows a tensor that is missing or misnamed.
        outline = self._outline or _outline_of(source if isinstance(source, Path) else source.folder)
        if self._outline is None and not self._warned:
            self._warned = True
            log.warning(
                "new weights cannot be compared with the server's model, %r, since its config is not on this "
                "machine, is quantized or needs its own code: if it is elsewhere, give the engine `config=`",
                self.name,
            )
        if outline is not None:
            outline.check(source)

    def _setting(self, name: str) -> object:
        text = self.config.get("text_config")
        return self.config.get(name, text.get(name) if isinstance(text, dict) else None)


def _folder_of(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(OSError, ValueError):
        if name and Path(name).is_dir():
            return Path(name)
        if isinstance(cached := try_to_load_from_cache(name, "config.json"), str):
            return Path(cached).parent
    return None


def _outline_of(folder: Path) -> Outline | None:
    config = folder_config(folder)
    if config and not config.get("quantization_config"):  # whose tensors have the quantizer's names
        with suppress(InputError):
            return Outline.read(str(folder))
    return None
