"""`Curriculum`, which decides what a stream samples, and `Selection`, which consults it at fixed points.

What a curriculum is asked, and what it has seen by then, never depends on the engines' speeds. It observes a batch
just before the user gets it, and chooses prompts only as the user asks for one. With a staleness of 1 and 4 groups
in a batch, asking for batch 0 chooses 8 prompts. Asking for batch 1 chooses the 4 of batch 2, having seen batch 0.

Where `keep` may drop groups, it chooses spares too, and more whenever the awaited batch is sure to need them.
Without staleness, spares that were not needed are chosen afresh for the next batch.
"""

import inspect
import json
import logging
import math
from collections import deque
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch

from tailrace._checks import real_number, whole_number
from tailrace._dynamic import Row
from tailrace._prompt_rows import beside
from tailrace.batch import Batch
from tailrace.errors import FormatError, InputError, RolloutError
from tailrace.rollout.assemble import Assembler, Samples
from tailrace.rollout.core.batching import Batching, Delivery
from tailrace.rollout.core.records import Prompt
from tailrace.rollout.order import Order
from tailrace.rollout.scores import sample_rewards
from tailrace.rollout.sources import read_or_fault
from tailrace.rollout.state import Selected
from tailrace.rollout.virtual import Owner

log = logging.getLogger("tailrace")

SPARE = 0.5  # with `keep`, the extra prompts to choose, as a share of those that a batch has lately taken
# An endless stream gives up once this many epochs, and at least this many prompts, were passed over in a row.
UNWANTED_EPOCHS, UNWANTED_PROMPTS = 10, 10_000


class Curriculum:
    """Rests a prompt for `rest` epochs once all its samples have had a reward of at least `solved`.

        for batch in rollout.stream(prompts, groups=64, epochs=None, score=score, curriculum=tr.Curriculum()): ...

    For a rule of your own, override all four methods. The rows and groups that they get have two more columns:
    `prompt_index`, the prompt's index in the stream's prompts, and `epoch`, which each source counts for itself.
    Epochs count on if the rollout's next stream is given the same curriculum.
    """

    _rest, _solved = 4, 1.0  # for a subclass that does not call `__init__`

    def __init__(self, *, rest: int = _rest, solved: float = _solved) -> None:
        self._rest, self._solved = whole_number("rest", rest, 1), real_number("solved", solved, -math.inf)

    @cached_property
    def _solved_in(self) -> dict[int, int]:
        """The epoch in which each prompt was solved, by its index."""
        return {}

    def observe(self, group: Batch) -> None:
        """Learn from one scored group. Groups come in issue order, and include those that `keep` has dropped."""
        rewards = sample_rewards(group)
        if rewards is None:
            raise InputError(
                "a Curriculum needs a `reward` column of numbers: give a `score` that returns one"
            )
        index = int(group["prompt_index"][0])
        if min(rewards) >= torch.tensor(self._solved, dtype=torch.float32):  # as rewards are rounded
            self._solved_in[index] = int(group["epoch"][0])
        else:
            self._solved_in.pop(index, None)

    def wants(self, row: Row) -> bool:
        """Whether to sample this prompt now. One that is passed over comes up again in the next epoch."""
        return bool(row["epoch"] > self._solved_in.get(row["prompt_index"], -math.inf) + self._rest)

    def state_dict(self) -> dict[str, Any]:
        """All that it has learnt, as plain JSON. It becomes a part of the rollout's state."""
        return {"prompts": list(self._solved_in), "epochs": list(self._solved_in.values())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` gave. A resumed stream calls this."""
        if state.keys() != {"prompts", "epochs"}:
            raise FormatError(
                f"the state was saved with another kind of curriculum: it has {list(state)!r:.80}"
            )
        self._solved_in = dict(zip(state["prompts"], state["epochs"], strict=True))


def check_curriculum(curriculum: object) -> None:
    methods = [getattr(curriculum, name, None) for name in ("observe", "wants")]
    if curriculum is not None and (isinstance(curriculum, type) or not all(map(callable, methods))):
        raise InputError(
            f"curriculum must be an object with `observe` and `wants`, as tr.Curriculum() is, not {curriculum!r:.60}"
        )
    if any(map(inspect.iscoroutinefunction, methods)):
        raise InputError("a curriculum's `observe` and `wants` must be plain functions, not async ones")
    kind = type(curriculum)
    if (
        issubclass(kind, Curriculum)
        and kind.observe != Curriculum.observe
        and kind.state_dict == Curriculum.state_dict
    ):
        log.warning(
            "%s has its own `observe` but no `state_dict`: a restart forgets what it adds", kind.__name__
        )


class Selection:
    """A stream's groups as its curriculum chooses them. It runs on the session's reader thread.

    A *position* counts all prompts in the stream's order, and a group's *number* only those that were wanted:
    if the curriculum passes over position 1, groups 0, 1 and 2 have the positions 0, 2 and 3.
    A method that a deadline or the user's error cuts short can be called again, and goes on where it stopped.
    """

    def __init__(
        self,
        curriculum: Curriculum,
        saved: Selected | None,
        order: Order,
        read: Callable[[int], Prompt],  # by row
        assembler: Assembler,
        batching: Batching,
        filters: bool,  # whether the stream has a `keep`
    ) -> None:
        self._curriculum, self._order, self._read, self._assembler = curriculum, order, read, assembler
        self._batching, self._filters = batching, filters
        if saved is not None and saved.curriculum is not None:
            curriculum.load_state_dict(saved.curriculum)
        saved = saved or Selected(
            passed=batching.settled, chosen=[], next=batching.settled, usual=batching.size
        )
        self._settled = batching.settled  # as of the latest batch observed; the rest are as in `Selected`
        self._passed, self._next = saved.passed, saved.next
        self._usual = saved.usual if filters else batching.size
        self._chosen = deque(saved.chosen)  # the positions of the groups from number `_settled` on
        self._prompts: dict[int, Prompt] = {}  # by position, so that none is tokenized twice
        self._observed = -1  # the number of the latest group that the curriculum has seen
        self.initial = self._state()

    @property
    def _exhausted(self) -> bool:
        return self._order.length is not None and self._next >= self._order.length

    def epochs_seen_by(self, curriculum: object) -> dict[str, int]:
        """The epochs from which the next stream counts on. From 0 again, a solved prompt would rest for ever."""
        return self._order.epochs_begun(self._passed) if curriculum is self._curriculum else {}

    def ahead(self) -> int:
        """Up to which group number to choose, as the user asks for a batch."""
        return self._settled + math.ceil(self._usual * (self._batching.staleness + 1 + SPARE * self._filters))

    def more(self) -> int:
        """Up to which group number to choose, once the awaited batch is sure to need more than were chosen."""
        return int(self._batching.chosen) + (math.ceil(self._usual) if self._filters else 1)

    def choose(self, until: int, owner: Owner) -> tuple[int, bool]:
        """Ask `wants` until group number `until`. Returns the groups chosen in all, and whether they are the last."""
        limit, unwanted = max(UNWANTED_EPOCHS * len(self._assembler.source), UNWANTED_PROMPTS), 0
        while self._settled + len(self._chosen) < until and not (self._exhausted or owner.closed):
            prompt = self._prompt_at(self._next)
            if prompt.fault or prompt.skipped or self._wants(prompt):
                self._prompts[self._next], unwanted = prompt, 0
                self._chosen.append(self._next)
            elif (unwanted := unwanted + 1) > limit and self._order.length is None:
                raise RolloutError(f"the curriculum has wanted none of the last {limit:,} prompts")
            self._next += 1
        return self._settled + len(self._chosen), self._exhausted

    def prompt(self, number: int) -> Prompt:
        position = self._chosen[number - self._settled]
        return self._prompts.get(position) or self._prompt_at(position)

    def observe(self, groups: list[Samples], delivery: Delivery) -> Selected:
        """Show the curriculum the groups that were scored on the way to a batch, and move past that batch."""
        for samples in groups:
            if (number := samples.group.number) > self._observed:
                rows = self._assembler.batch([samples])
                cells = self._columns(self._chosen[number - self._settled])
                added = {name: torch.full([len(rows)], cell) for name, cell in cells.items()}
                columns = beside(added, dict(rows.items()))
                self._curriculum.observe(Batch(columns, ids=rows.ids, info=rows.info))
                self._observed = number
        if used := delivery.settled - self._settled:
            for _ in range(used):
                self._passed = self._chosen.popleft() + 1
                self._prompts.pop(self._passed - 1, None)
            self._settled = delivery.settled
            self._usual = (self._usual + used) / 2 if self._filters else self._usual
        if not self._chosen:
            self._passed = self._next
        elif not self._batching.staleness:  # the spares were chosen before this batch was observed
            self._next = self._passed
            self._chosen.clear()
            self._prompts.clear()
        return self._state()

    def _state(self) -> Selected:
        saves = hasattr(self._curriculum, "state_dict") and hasattr(self._curriculum, "load_state_dict")
        own = self._curriculum.state_dict() if saves else None
        if saves and not isinstance(own, dict):
            raise InputError(f"a curriculum's `state_dict` must return a dict, not {own!r:.60}")
        try:
            copied = json.loads(json.dumps(own, allow_nan=False))
            if copied != own:
                raise ValueError("JSON would change its tuples, or its keys that are not text")
        except (TypeError, ValueError) as error:
            raise InputError(f"a curriculum's state must be plain JSON: {error}") from None
        return Selected(
            curriculum=copied,
            passed=self._passed,
            chosen=list(self._chosen),
            next=self._next,
            usual=self._usual,
            earlier_epochs=self._order.earlier,
        )

    def _wants(self, prompt: Prompt) -> bool:
        answer = self._curriculum.wants(beside(self._columns(self._next), self._assembler.source.row(prompt)))
        if answer is None:
            raise InputError("a curriculum's `wants` must return True or False, not None")
        return bool(answer)

    def _columns(self, position: int) -> dict[str, int]:
        row, epoch = self._order.at(position)
        return {"prompt_index": row, "epoch": epoch}

    def _prompt_at(self, position: int) -> Prompt:
        return read_or_fault(self._read, self._order.at(position).row)
