"""What `--score` names: a built-in comparison with the file's answers, or the user's function in a `Scorer`."""

import itertools
import os
from abc import abstractmethod
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from tailrace.cli import functions
from tailrace.cli.answers import BUILT_IN, Answers
from tailrace.errors import InputError
from tailrace.prompts.rows import PromptTable
from tailrace.rollout.chain import Tokenizer
from tailrace.rollout.scorer import Scored, Scorer, pool_of, samples_of
from tailrace.runs.layout import Settings

if TYPE_CHECKING:
    from tailrace.batch import Batch

TIMEOUT = 10.0  # seconds for one sample


class Score(AbstractContextManager["Score"]):
    settings: Settings  # all that decides the rewards, so that a folder with others is scored again

    @abstractmethod
    def __call__(self, samples: "Batch", tokenizer: Tokenizer) -> list[Scored]:
        """The outcome for each row on its own, so that one failure costs no sibling its reward."""

    def __exit__(self, *_: object) -> None:
        """End its processes, if it has any."""


class _BuiltIn(Score):
    def __init__(self, name: str, answers: Answers, rows: range, stop: list[str], has_agent: bool) -> None:
        self._name, self._answers, self._stop, self._has_agent = name, answers, stop, has_agent
        self.settings = {"score": name, "answer_column": answers.column}
        for row in rows:  # a bad answer is refused before any work is spent
            answers.check(row, name)

    def __call__(self, samples: "Batch", tokenizer: Tokenizer) -> list[Scored]:
        groups = samples["group"].tolist()
        checks = {group: self._answers.check(group, self._name) for group in groups}
        texts = _last_turns(samples, tokenizer) if self._has_agent else samples["response"]
        for stop in self._stop:  # a response ends with its stop string, which is no part of the answer
            texts = [text.partition(stop)[0] for text in texts]
        rewards = [float(checks[group](text)) for group, text in zip(groups, texts, strict=True)]
        return [Scored({"reward": [reward]}) for reward in rewards]


class _Function(Score):
    def __init__(self, name: str, table: PromptTable, answers: Answers | None, timeout: float | None) -> None:
        function = functions.load("--score", name, ("sample",))
        self._table, self._answers = table, answers
        self._scorer = Scorer(function, timeout=timeout or TIMEOUT)
        self.settings = {"score": os.path.normpath(name), "score_code": functions.code_digest(function)}
        if answers is not None:
            self.settings["answer_column"] = answers.column
        if timeout is not None:
            self.settings["score_timeout"] = timeout

    def __call__(self, samples: "Batch", tokenizer: Tokenizer) -> list[Scored]:
        futures = []
        for sample in samples_of(samples):
            row = self._table.row(sample["group"])
            # The folder has renamed these two, and a `Scorer` in the user's own loop gets them as they were.
            sample |= {name: row.get(name) for name in ("id", "reward") if name in self._table.columns}
            if self._answers is not None:
                sample["answer"] = self._answers[sample["group"]]
            futures.append(pool_of(self._scorer).submit([sample], 0))
        return [future.result() for future in futures]

    def __exit__(self, *_: object) -> None:
        self._scorer.close()


def choose_score(table: PromptTable, options: Settings, stop: list[str]) -> Score | None:
    """`options` are those of the command that are not None."""
    name, column = options.get("score"), options.get("answer_column")
    if name is None:
        return None
    if name in BUILT_IN:
        rows = range(table.size)[: options.get("limit")]
        return _BuiltIn(name, Answers(table, column), rows, stop, has_agent="agent" in options)
    if ":" not in name:
        raise InputError(f"--score must be {', '.join(BUILT_IN)} or MODULE:FUNCTION, not {name!r}")
    answers = None if column is None else Answers(table, column)
    return _Function(name, table, answers, options.get("score_timeout"))


def _last_turns(episodes: "Batch", tokenizer: Tokenizer) -> list[str]:
    """What the model wrote last in each row. The whole `response` also has earlier turns and the tools' output."""
    texts = []
    responses, masks = episodes["response_ids"].tolist(), episodes["response_mask"].tolist()
    for tokens, mask in zip(responses, masks, strict=True):
        stretches = itertools.groupby(zip(tokens, mask, strict=True), key=lambda pair: pair[1])
        turns = [[token for token, _ in stretch] for is_models, stretch in stretches if is_models]
        texts.append(tokenizer.decode(turns[-1], skip_special_tokens=True) if turns else "")
    return texts
