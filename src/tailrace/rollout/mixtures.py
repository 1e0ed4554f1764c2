"""A mixture as one `Source`, whose rows are those of its sources, one after the other."""

from dataclasses import replace
from functools import cached_property

from tailrace._dynamic import Row
from tailrace._mixture import Mixture, with_source
from tailrace._prompt_rows import ChatPrompt
from tailrace.errors import InputError
from tailrace.rollout.core.records import Prompt
from tailrace.rollout.sources import Source, read_or_fault


def open_source(prompts: object, *, context: int | None, vocabulary: int | None) -> Source:
    if isinstance(prompts, Mixture):
        return MixedSource(prompts, context=context, vocabulary=vocabulary)
    return Source(prompts, context=context, vocabulary=vocabulary)


class MixedSource(Source):
    def __init__(self, prompts: Mixture, *, context: int | None, vocabulary: int | None) -> None:
        super().__init__(prompts, context=context, vocabulary=vocabulary)
        self.mixture = prompts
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
        return replace(prompt, row=row, cells=self._all_columns | with_source(name, prompt.cells))

    def chat(self, prompt: Prompt) -> ChatPrompt | None:
        name, own = self.mixture.locate(prompt.row)
        return self._sources[name].chat(replace(prompt, row=own))

    @cached_property
    def _all_columns(self) -> Row:
        """None for each column of any source, so that a batch has the same columns whichever sources it holds."""
        columns: Row = {}
        for name, source in self._sources.items():
            for row in range(min(len(source), 16)):  # the first good row stands for its source
                prompt = read_or_fault(source.prompt, row)
                if not (prompt.fault or prompt.skipped):
                    columns |= dict.fromkeys(with_source(name, prompt.cells))
                    break
        return columns
