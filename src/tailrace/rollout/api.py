"""`Rollout`: what users call, from their own threads."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from threading import get_ident
from typing import Any, Literal

import msgspec

from tailrace._checks import one_of, real_number, whole_number
from tailrace.batch import Batch
from tailrace.errors import DeadlineError, InputError, RolloutError
from tailrace.rollout import options
from tailrace.rollout.accounts import Accounts
from tailrace.rollout.agent import Agent
from tailrace.rollout.assemble import Assembler, Numbering
from tailrace.rollout.chain import Tokenizer
from tailrace.rollout.control import Control
from tailrace.rollout.core import policies
from tailrace.rollout.core.batching import Batching
from tailrace.rollout.core.records import Prompt
from tailrace.rollout.curriculum import Curriculum, Selection, check_curriculum
from tailrace.rollout.engine import Engine, Sampling
from tailrace.rollout.handover import Handover
from tailrace.rollout.meter import Load
from tailrace.rollout.mixtures import open_source
from tailrace.rollout.options import RowSampling, Samplings
from tailrace.rollout.order import Order
from tailrace.rollout.scores import GroupFunction, Scoring
from tailrace.rollout.session import Session
from tailrace.rollout.sources import Source, Subset
from tailrace.rollout.state import Kind, Position, State, read_state, require_same
from tailrace.rollout.stream import Stream
from tailrace.rollout.threads import UserError, in_user_code
from tailrace.rollout.transcript import Limits

# Of `generate` and `stream`, the one that is called first numbers its groups from 0, and the other from here.
SECOND_KIND = 10**9


class Rollout(Control):
    """Turns prompts into `n` samples each, on a pool of engines that it starts and closes.

        with tr.Rollout(engines, n=8, tokenizer=tokenizer) as rollout:
            for batch in rollout.stream(prompts, groups=64, score=score): ...

    A sample's random numbers follow from `seed`, its group and its number, wherever and whenever it runs.
    `sampling` may be a function of a prompt's row, and `policy` places the samples on the engines.
    `max_staleness` is how many batches generation may run ahead: with 1, batch 5 is sampled while you train on 4.
    With a `tokenizer`, rows have a decoded `response` and `sampling` may have stop strings. `first_group` shifts
    the group numbers and ids, for rollouts whose rows will be joined. `patience` is the seconds for which an
    engine may be silent, and `peak_flops` a device's peak, for the metric `mfu`.

    With an `agent`, a function of an `Episode` and its prompt's row, a sample is as many turns as that takes
    within `limits`. `tool_format` names or describes the model's tool calls, where its template does not show
    them. `endpoint` is the `HOST:PORT` behind `episode.base_url`, by default a free port on loopback.
    """

    def __init__(
        self,
        engines: Sequence[Engine],
        *,
        n: int = 1,
        sampling: Sampling | RowSampling | None = None,
        seed: int = 0,
        max_staleness: int = 0,
        policy: str = policies.DEFAULT,
        patience: float = 120.0,
        peak_flops: float | None = None,
        tokenizer: Tokenizer | None = None,
        first_group: int = 0,
        agent: Agent | None = None,
        limits: Limits | None = None,
        tool_format: str | Mapping[str, object] | None = None,
        endpoint: str | None = None,
    ) -> None:
        super().__init__(engines, policy=policy, patience=patience, peak_flops=peak_flops)
        self._n = whole_number("n", n, 1)
        if tokenizer is not None and (isinstance(tokenizer, bytes) or not hasattr(tokenizer, "decode")):
            raise InputError(f"tokenizer must be a transformers tokenizer, not {tokenizer!r:.80}")
        self._tokenizer, self._first_group = tokenizer, whole_number("first_group", first_group, 0)
        self._samplings = options.checked_samplings(sampling, Samplings(Sampling()), tokenizer)
        self._agents = options.checked_agents(agent, limits, tokenizer, tool_format, endpoint)
        self._seed = whole_number("seed", seed, 0)
        self._max_staleness = whole_number("max_staleness", max_staleness, 0)
        self._resume: Position | None = None  # a loaded state's, until a stream goes on from it
        self._shuffle = False  # whether the latest stream shuffles
        self._leading: Kind | None = None  # the kind of call that came first
        self._generated = 0  # groups that `generate` has issued
        self._accounts = Accounts()

    @property
    def max_staleness(self) -> int:
        """How many batches generation may run ahead."""
        return self._max_staleness

    @property
    def metrics(self) -> dict[str, float]:
        """Numbers for the latest batch, such as "reward/mean". A thread that has had a batch sees its own."""
        return self._accounts.latest().metrics

    @property
    def failures(self) -> dict[int, str]:
        """The reason for each group that failed on the way to the latest batch, by its `group`."""
        return self._accounts.latest().failures

    @property
    def loads(self) -> list[Load]:
        """(seconds, engine, running samples) at each change of load on the way to the latest batch."""
        return self._accounts.latest().loads

    def generate(
        self,
        prompts: object,
        *,
        n: int | None = None,
        sampling: Sampling | RowSampling | None = None,
        seed: int | None = None,
        score: GroupFunction | None = None,
        baseline: bool = False,
        on_error: Literal["raise", "skip"] = "raise",
        timeout: float | None = None,
    ) -> Batch:
        """Sample every prompt, and return a row for each sample, in the prompts' order.

            accuracy = rollout.generate(test_prompts, n=1, score=score)["reward"].mean()

        `n` and `sampling` replace the rollout's for this call. Each call draws afresh, unless it has a `seed` of
        its own. `score` and `baseline` are as in `stream`. Where a group fails or `timeout` passes, the error's
        `finished` holds the groups that are whole; `on_error="skip"` leaves failed groups out instead.
        """
        one_of("on_error", on_error, ("raise", "skip"))
        n = self._n if n is None else whole_number("n", n, 1)
        seed = None if seed is None else whole_number("seed", seed, 0)
        samplings = options.checked_samplings(sampling, self._samplings, self._tokenizer)
        options.check_options(timeout, score=score)
        if self._agents and in_user_code():  # the new episodes could wait for ever for the one that calls
            raise InputError("with an agent, `generate` cannot be called from the agent or from a `score`")
        if score is not None and in_user_code():
            raise InputError("a `score` may call `generate`, but not with a `score` of its own")
        source, read = self._source(prompts, samplings)
        began = time.monotonic()
        with self._lock:
            first, self._generated = self._generated, self._generated + len(source)
            numbering = self._numbering("generate", range(first, first + len(source)), seed)
        assembler = self._assembler(source, numbering, n, baseline, samplings.shared)
        batching = _batching(assembler, scored=score is not None, size=max(len(source), 1), total=len(source))
        handover = self._open(batching, assembler, read, timeout, score=score)
        try:
            if on_error == "raise":
                handover.read_all()
            peeked = handover.peek(spent=time.monotonic() - began)
        except UserError as error:  # from reading a prompt, so the caller gets the original
            raise error.__cause__ or error from None
        except DeadlineError as error:
            error.finished = handover.finished()
            raise
        finally:
            handover.loop.post(lambda: handover.runtime.drop(handover.session))
        if peeked.failures and on_error == "raise":
            group, reason = next(iter(peeked.failures.items()))
            message = f"{len(peeked.failures)} of {len(source)} groups failed; group {group}: {reason}"
            raise RolloutError(message, peeked.batch, peeked.failures)
        return peeked.batch

    def stream(
        self,
        prompts: object,
        *,
        groups: int,
        epochs: int | None = 1,
        shuffle: bool = True,
        score: GroupFunction | None = None,
        keep: GroupFunction | None = None,
        baseline: bool = False,
        max_filtered: int | None = None,
        max_failed: float = 0.1,
        timeout: float | None = None,
        sampling: Sampling | RowSampling | None = None,
        curriculum: Curriculum | None = None,
    ) -> Stream:
        """Batches of the next `groups` groups, in issue order, that pass `keep`. The last may be short.

            for batch in rollout.stream(prompts, groups=64, score=score, keep=tr.rewards_differ): ...

        `score` is a `Scorer`, or a function of a group's `Batch` that returns rewards or a dict of columns.
        `baseline` adds a greedy sample to compare with. `sampling` replaces the rollout's, and a `curriculum`
        chooses among the prompts. `epochs=None` never ends. The stream gives up once `max_filtered` groups in a
        row were dropped, or a share of `max_failed` has failed. After `timeout` or Ctrl-C it can be asked again.
        """
        options.check_options(timeout, score=score, keep=keep)
        groups = whole_number("groups", groups, 1)
        epochs = None if epochs is None else whole_number("epochs", epochs, 1)
        max_filtered = max(256, 10 * groups) if max_filtered is None else max_filtered
        max_filtered = whole_number("max_filtered", max_filtered, 0)
        max_failed, shuffle = real_number("max_failed", max_failed, 0, 1), bool(shuffle)
        samplings = options.checked_samplings(sampling, self._samplings, self._tokenizer)
        check_curriculum(curriculum)
        prompts, only, first_sample = prompts if isinstance(prompts, Subset) else (prompts, None, 0)
        source, read = self._source(prompts, samplings)
        if not len(source):
            raise InputError("there are no prompts to stream")
        with self._lock:
            if self._resume:
                self._resume.require_same(source, shuffle, curriculum)
            first = self._end_stream()
            at = self._resume or Position(
                prompts="", shuffle=shuffle, first=first, settled=0, batches=0, counts={}
            )
            earlier = at.selected.earlier_epochs if at.selected else {}
            if (previous := self._accounts.stream) and previous.selection:
                earlier = previous.selection.epochs_seen_by(curriculum)
            order = Order(source, f"{self._seed} {at.first}" if shuffle else None, epochs, earlier)
            counts = range(at.first, sys.maxsize) if only is None else only
            numbering = replace(self._numbering("stream", counts), first_sample=first_sample)
            assembler = self._assembler(source, numbering, self._n - first_sample, baseline, samplings.shared)
            batching = _batching(
                assembler,
                scored=score is not None or keep is not None,
                size=groups,
                total=order.length if only is None else len(only),
                staleness=self._max_staleness,
                max_filtered=max_filtered,
                max_failed=max_failed,
                formed=at.batches,
                settled=at.settled,
                counts=at.counts,
                curriculum=curriculum is not None,
            )
            selection = None
            if curriculum is not None:
                selection = Selection(
                    curriculum, at.selected, order, read, assembler, batching, keep is not None
                )

            def prompt(number: int) -> Prompt:
                if selection:
                    return selection.prompt(number)
                return read(order.at(number if only is None else int(only[number])).row)

            handover = self._open(
                batching, assembler, prompt, timeout, score=score, keep=keep, selection=selection
            )
            self._resume, self._accounts.stream, self._shuffle = None, handover.session, shuffle
        return Stream(handover)

    def state_dict(self) -> dict[str, Any]:
        """Where the rollout stands, as plain JSON to save with a checkpoint and give to `load_state_dict`.

        Every batch that was yielded counts as trained on; all else will be issued again.
        """
        loop, runtime = self._started or self._start()
        at = self._resume
        if at is None and (session := self._accounts.stream):
            taken, source = session.bookmark.position, session.assembler.source
            at = Position(
                prompts=source.fingerprint,
                cells=source.cells_fingerprint,
                shuffle=self._shuffle,
                first=int(session.assembler.numbering.counts[0]),
                settled=taken.settled,
                batches=taken.number + 1,
                counts={state: count for state, count in taken.counts.items() if state != "pending"},
                selected=session.bookmark.selected,
            )
        if at and at.selected and at.selected.curriculum is None:
            raise InputError(
                "to be saved with the stream, a curriculum needs `state_dict` and `load_state_dict`"
            )
        versions = runtime.pool.versions
        weights = versions.number if self._closed else loop.call(lambda: versions.number)
        state = State(
            seed=self._seed,
            n=self._n,
            weights=weights,
            generated=self._generated,
            stream=at,
            leading=self._leading,
        )
        return dict(msgspec.to_builtins(state))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Have the next `stream` go on from a `state_dict`. The engines' present weights get its version number."""
        saved = read_state(state)
        require_same("seed", saved.seed, self._seed)
        require_same("n", saved.n, self._n)
        loop, runtime = self._start()
        with self._lock:
            self._end_stream()
            loop.call(lambda: setattr(runtime.pool.versions, "number", saved.weights))
            self._generated, self._resume, self._accounts.stream = saved.generated, saved.stream, None
            # A state of version 1 has no `leading`. A stream then keeps its numbers, since a run has stored them.
            implied: Kind | None = "stream" if saved.stream else "generate" if saved.generated else None
            self._leading = saved.leading or implied

    def _end_stream(self) -> int:
        """Stop the open stream, if any. Returns the number from which the next one counts its groups."""
        if (session := self._accounts.stream) is None:
            return 0
        loop, runtime = self._start()
        loop.call(lambda: runtime.drop(session))
        return int(session.assembler.numbering.counts[0]) + session.bookmark.position.settled

    def _source(self, prompts: object, samplings: Samplings) -> tuple[Source, Callable[[int], Prompt]]:
        """The checked prompts, and the function that reads one by its row."""
        pool = self._start()[1].pool
        source = open_source(prompts, context=pool.context, vocabulary=pool.vocabulary)
        return source, options.row_reader(source, samplings, pool, self._tokenizer is not None)

    def _numbering(self, kind: Kind, counts: Sequence[int], seed: int | None = None) -> Numbering:
        self._leading = self._leading or kind
        return Numbering(
            kind=kind,
            counts=counts,
            seed=self._seed if seed is None else seed,
            seeded_from=0 if seed is None or not counts else counts[0],
            first_id=self._first_group,
            first_group=self._first_group + SECOND_KIND * (kind != self._leading),
        )

    def _assembler(
        self, source: Source, numbering: Numbering, n: int, baseline: bool, sampling: Sampling
    ) -> Assembler:
        loop, runtime = self._start()
        return Assembler(
            source=source,
            numbering=numbering,
            n=n,
            baseline=bool(baseline),
            agents=self._agents is not None,
            sampling=sampling,
            logprobs=loop.call(lambda: runtime.pool.logprobs(sampling)),
            tokenizer=self._tokenizer,
        )

    def _open(
        self,
        batching: Batching,
        assembler: Assembler,
        prompt: Callable[[int], Prompt],
        timeout: float | None,
        *,
        score: GroupFunction | None,
        keep: GroupFunction | None = None,
        selection: Selection | None = None,
    ) -> Handover:
        loop, runtime = self._start()

        def open_session() -> Session:
            scoring = Scoring(score, keep, assembler, runtime.user)
            session = Session(batching, assembler, prompt, scoring, selection, runtime.reading())
            runtime.open(session)
            return session

        session = loop.call(open_session)
        return Handover(session, loop, runtime, self._accounts, timeout, lambda: self._pauser == get_ident())


def _batching(assembler: Assembler, *, scored: bool, **others: Any) -> Batching:
    return Batching(
        samples=assembler.n + assembler.baseline,
        budget=assembler.sampling.max_new_tokens,
        context=assembler.source.context,
        agents=assembler.agents,
        scored=scored or assembler.agents,
        **others,
    )
