"""A mixture as one `Source`, whose rows are those of its sources, one after the other."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from tailrace._mixture import Mixture, with_source
from tailrace.errors import InputError
from tailrace.rollout.chain import Tokenizer
from tailrace.rollout.core.records import Prompt
from tailrace.rollout.sources import Source


def open_source(prompts: object, *, context: int | None, vocabulary: int | None) -> Source:
    kind = MixedSource if isinstance(prompts, Mixture) else Source
    return kind(prompts, context=context, vocabulary=vocabulary)


class MixedSource(Source):
    def __init__(self, prompts: Any, *, context: int | None, vocabulary: int | None) -> None:
        super().__init__(prompts, context=context, vocabulary=vocabulary)
        self.mixture: Mixture = prompts
        self._sources = {
            name: Source(rows, context=context, vocabulary=vocabulary)
            for name, rows in self.mixture.sources.items()
        }
        if sum(map(len, self._sources.values())) != len(self):
            raise InputError("a source has gained or lost prompts since it was mixed: call Prompts.mix again")

    def check_size(self) -> None:
        for source in self._sources.values():
            source.check_size()

    @cached_property
    def fingerprint(self) -> str:
        weights = self.mixture.weights
        return " ".join(f"{name!a} {weights[name]} {one.fingerprint}" for name, one in self._sources.items())

    @cached_property
    def cells_fingerprint(self) -> str:
        return " ".join(source.cells_fingerprint for source in self._sources.values())

    def prompt(self, row: int) -> Prompt:
        name, own = self.mixture.locate(row)
        try:
            prompt = self._sources[name].prompt(own)
        except InputError as error:
            raise InputError(f"source {name!r}: {error}") from None
        return replace(prompt, row=row, cells=self._blank | with_source(name, prompt.cells))

    def messages(self, prompt: Prompt, tokenizer: Tokenizer | None) -> list[dict[str, Any]]:
        name, own = self.mixture.locate(prompt.row)
        return self._sources[name].messages(replace(prompt, row=own), tokenizer)

    @cached_property
    def _blank(self) -> dict[str, Any]:
        """None for each column of any source, so that a batch has the same columns whichever sources it holds."""
        columns: dict[str, Any] = {}
        for name, source in self._sources.items():
            for row in range(min(len(source), 16)):
                try:
                    prompt = source.prompt(row)
                except InputError:  # which that row's own group will report
                    continue
                if not prompt.skipped:
                    columns |= dict.fromkeys(with_source(name, prompt.cells))
                    break
        return columns
