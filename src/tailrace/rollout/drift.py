"""Whether the engines hold the trainer's model, judged by a few logprobs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tailrace._checks import whole_number
from tailrace.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Drift:
    """What `Rollout.check_drift` found. Engines are known by their numbers, as in a batch's `engine`."""

    gaps: Mapping[int, float]  # the mean absolute difference from the trainer's logprobs
    unchecked: Mapping[int, str]  # why an engine gave none: it is out of service, or cannot
    tolerance: float

    @property
    def drifted(self) -> list[int]:
        """The engines that hold another model."""
        return [engine for engine, gap in self.gaps.items() if not gap <= self.tolerance]  # NaN too

    @property
    def ok(self) -> bool:
        """Whether some engine was checked, and none has drifted."""
        return bool(self.gaps) and not self.drifted

    def __str__(self) -> str:
        found = {
            engine: f"{'DIFFERS from' if engine in self.drifted else 'matches'} the trainer (gap {gap:.1e})"
            for engine, gap in self.gaps.items()
        } | {engine: f"was not checked ({reason!r})" for engine, reason in self.unchecked.items()}
        return "; ".join(f"engine {engine} {found[engine]}" for engine in sorted(found))


class Reference:
    """The trainer's side of the check."""

    def __init__(
        self, prompt_ids: object, response_ids: object, given: object, vocabulary: int | None
    ) -> None:
        try:
            prompts, responses, logprobs = _rows(prompt_ids), _rows(response_ids), _rows(given)
            self._logprobs = [[float(value) for value in row] for row in logprobs if row]
        except (TypeError, ValueError):
            raise InputError(
                "prompt_ids, response_ids and logprobs must each be a Ragged or a list of lists"
            ) from None
        if len(prompts) != len(responses) or list(map(len, responses)) != list(map(len, logprobs)):
            raise InputError("there must be a prompt for each response, and a logprob for each of its tokens")
        if not any(responses) or not all(prompts):
            raise InputError("a drift check needs a response token, and no prompt may be empty")
        if not all(math.isfinite(value) for row in self._logprobs for value in row):
            raise InputError("some of the trainer's logprobs are NaN or infinite")
        self.sequences = [
            [whole_number("a token id", token, 0) for token in (*prompt, *response)]
            for prompt, response in zip(prompts, responses, strict=True)
            if response
        ]
        if vocabulary and (token := max(map(max, self.sequences))) >= vocabulary:
            raise InputError(f"token id {token} is outside the model's vocabulary of {vocabulary}")

    def compare(self, answers: Mapping[int, Sequence[Sequence[float]] | str], tolerance: float) -> Drift:
        gaps, unchecked = {}, {}
        for engine, rows in answers.items():
            if isinstance(rows, str):
                unchecked[engine] = rows
            elif [len(row) + 1 for row in rows] != list(map(len, self.sequences)):
                unchecked[engine] = "it gave too few or too many logprobs"
            else:
                differences = [
                    abs(theirs - ours)
                    for row, expected in zip(rows, self._logprobs, strict=True)
                    for theirs, ours in zip(row[-len(expected) :], expected, strict=True)
                ]
                gaps[engine] = sum(differences) / len(differences)
        return Drift(gaps=gaps, unchecked=unchecked, tolerance=tolerance)


def _rows(given: Any) -> list[list[float]]:
    rows = given.tolist() if hasattr(given, "tolist") else given
    return [list(row.tolist() if hasattr(row, "tolist") else row) for row in rows]
