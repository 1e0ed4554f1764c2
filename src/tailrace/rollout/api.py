"""`Rollout`: what users call, from their own threads."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from threading import get_ident
from typing import Any, Literal

import msgspec

from tailrace._checks import real_number, whole_number
from tailrace.batch import Batch
from tailrace.errors import DeadlineError, InputError, RolloutError
from tailrace.rollout.accounts import Accounts
from tailrace.rollout.agent import Agent
from tailrace.rollout.assemble import Assembler, Numbering
from tailrace.rollout.chain import Tokenizer
from tailrace.rollout.control import Control
from tailrace.rollout.core import policies
from tailrace.rollout.core.batching import Batching
from tailrace.rollout.core.records import Prompt
from tailrace.rollout.engine import Engine, Sampling, checked_sampling
from tailrace.rollout.loop import Loop
from tailrace.rollout.options import check_options, checked_agents
from tailrace.rollout.scores import GroupFunction
from tailrace.rollout.session import Ready, Session
from tailrace.rollout.sources import Source, Subset, epoch_order
from tailrace.rollout.state import Kind, Position, State, read_state, require_same
from tailrace.rollout.stream import Stream
from tailrace.rollout.threads import UserError, in_user_code
from tailrace.rollout.transcript import Limits

SECOND_KIND = 10**9  # the first `group` of `generate` after a stream, and of a stream after `generate`


class Rollout(Control):
    """Turns prompts into `n` samples each, on a pool of engines that it starts and closes.

        with tr.Rollout(engines, n=8, tokenizer=tokenizer) as rollout:
            for batch in rollout.stream(prompts, groups=64, score=score): ...

    A sample's random numbers follow from `seed`, its group and its number, wherever and whenever it runs.
    `max_staleness` is how many batches generation may run ahead. With a `tokenizer`, rows have a decoded
    `response` and `sampling` may have stop strings. `first_group` shifts the group numbers and ids, for
    rollouts whose rows will be joined. `patience` is the seconds for which an engine may be silent.

    With an `agent`, a function of an `Episode` and its prompt's row, a sample is as many turns as that takes
    within `limits`. `tool_format` names or describes the model's tool calls, where its template does not show
    them. `endpoint` is the `HOST:PORT` behind `episode.base_url`, by default a free port on loopback.
    """

    def __init__(
        self,
        engines: Sequence[Engine],
        *,
        n: int = 1,
        sampling: Sampling | None = None,
        seed: int = 0,
        max_staleness: int = 0,
        policy: str = policies.DEFAULT,
        patience: float = 120.0,
        peak_flops: float | None = None,
        tokenizer: Tokenizer | None = None,
        first_group: int = 0,
        agent: Agent | None = None,
        limits: Limits | None = None,
        tool_format: str | Mapping[str, Any] | None = None,
        endpoint: str | None = None,
    ) -> None:
        super().__init__(engines, policy=policy, patience=patience, peak_flops=peak_flops)
        self._n = whole_number("n", n, 1)
        if tokenizer is not None and (isinstance(tokenizer, bytes) or not hasattr(tokenizer, "decode")):
            raise InputError(f"tokenizer must be a transformers tokenizer, not {tokenizer!r:.80}")
        self._tokenizer, self._first_group = tokenizer, whole_number("first_group", first_group, 0)
        self._sampling = self._checked(sampling, Sampling())
        self._agents = checked_agents(agent, limits, tokenizer, tool_format, endpoint)
        self._seed = whole_number("seed", seed, 0)
        self._max_staleness = whole_number("max_staleness", max_staleness, 0)
        self._resume: Position | None = None
        self._streaming: Session | None = None
        self._shuffle = False  # the stream's
        self._leading: Kind | None = None
        self._generated = 0  # groups that `generate` has issued
        self._accounts = Accounts()

    @property
    def max_staleness(self) -> int:
        """How many batches generation may run ahead."""
        return self._max_staleness

    @property
    def metrics(self) -> dict[str, float]:
        """A flat account of the latest batch that this thread got, or if it got none, that any did."""
        return self._accounts.latest().metrics

    @property
    def failures(self) -> dict[int, str]:
        """The reason for each group that failed on the way to that batch."""
        return self._accounts.latest().failures

    @property
    def loads(self) -> list[tuple[float, int, int]]:
        """(seconds, engine, running samples) at each change on the way to that batch."""
        return self._accounts.latest().loads

    def generate(
        self,
        prompts: Any,
        *,
        n: int | None = None,
        sampling: Sampling | None = None,
        seed: int | None = None,
        score: GroupFunction | None = None,
        baseline: bool = False,
        on_error: Literal["raise", "skip"] = "raise",
        timeout: float | None = None,
    ) -> Batch:
        """Turn every prompt, and return a row for each sample, in the prompts' order.

        Each call draws afresh, unless it is given a `seed` of its own. Where a group fails or `timeout`
        passes, the error's `finished` holds the groups that are whole.
        """
        if on_error not in ("raise", "skip"):
            raise InputError(f"on_error must be 'raise' or 'skip', not {on_error!r}")
        n = self._n if n is None else whole_number("n", n, 1)
        seed = None if seed is None else whole_number("seed", seed, 0)
        sampling = self._checked(sampling, self._sampling)
        check_options(timeout, score=score)
        if self._agents and in_user_code():  # its episodes could wait for ever for the caller's place or loop
            raise InputError("with an agent, `generate` cannot be called from the agent or from a `score`")
        if score is not None and in_user_code():
            raise InputError("a `score` may call `generate`, but not with a `score` of its own")
        loop, runtime = self._start()
        began = time.monotonic()
        source = Source(prompts, context=runtime.pool.context, vocabulary=runtime.pool.vocabulary)
        with self._lock:
            first, self._generated = self._generated, self._generated + len(source)
            numbering = self._numbering("generate", range(first, first + len(source)), seed)
        batching = Batching(
            size=max(len(source), 1),
            total=len(source),
            samples=n + bool(baseline),
            budget=sampling.max_new_tokens,
            context=runtime.pool.context,
            agents=self._agents is not None,
            scored=score is not None or self._agents is not None,
        )
        session = self._open(batching, source, source.prompt, numbering, n=n, sampling=sampling, score=score)
        try:
            if on_error == "raise":
                loop.run(session.read_all(len(source)), timeout, lambda: _late(loop, session, timeout))
            ready = self._peek(session, timeout, spent=time.monotonic() - began)
        except UserError as error:  # the prompt's own
            raise error.__cause__ or error from None
        except DeadlineError as error:
            error.finished = _finished(loop, session)
            raise
        finally:
            loop.post(lambda: runtime.drop(session))
        assert ready.batch is not None and ready.account is not None
        if (failures := ready.account.failures) and on_error == "raise":
            group, reason = next(iter(failures.items()))
            message = f"{len(failures)} of {len(source)} groups failed; group {group}: {reason}"
            raise RolloutError(message, ready.batch, failures)
        return ready.batch

    def stream(
        self,
        prompts: Any,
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
    ) -> Stream:
        """Batches of the next `groups` groups, in issue order, that pass `keep`. The last may be short.

        `epochs=None` never ends. After a `DeadlineError` or Ctrl-C, the stream can be asked again.
        """
        check_options(timeout, score=score, keep=keep)
        groups = whole_number("groups", groups, 1)
        epochs = None if epochs is None else whole_number("epochs", epochs, 1)
        max_filtered = max(256, 10 * groups) if max_filtered is None else max_filtered
        max_filtered = whole_number("max_filtered", max_filtered, 0)
        max_failed, shuffle = real_number("max_failed", max_failed, 0, 1), bool(shuffle)
        loop, runtime = self._start()
        prompts, only, first_sample = prompts if isinstance(prompts, Subset) else (prompts, None, 0)
        source = Source(prompts, context=runtime.pool.context, vocabulary=runtime.pool.vocabulary)
        if not len(source):
            raise InputError("there are no prompts to stream")
        with self._lock:
            if (before := self._streaming) is not None:
                loop.call(lambda: runtime.drop(before))
            first = int(before.assembler.numbering.counts[0]) + before.position.settled if before else 0
            at = self._resume or Position(
                prompts="", shuffle=shuffle, first=first, settled=0, batches=0, counts={}
            )
            if self._resume:
                require_same("shuffle", at.shuffle, shuffle)
                if at.prompts != source.fingerprint:
                    raise InputError("the prompts, or their tokens, have changed since the state was saved")
                if at.cells is not None and at.cells != source.cells_fingerprint:
                    raise InputError(
                        "the prompts' other columns, such as their answers, have changed since the state was "
                        "saved: to go on anyway, set state['stream']['cells'] to None"
                    )
            batching = Batching(
                size=groups,
                total=None if epochs is None else epochs * len(source if only is None else only),
                samples=self._n - first_sample + bool(baseline),
                budget=self._sampling.max_new_tokens,
                context=runtime.pool.context,
                staleness=self._max_staleness,
                agents=self._agents is not None,
                scored=score is not None or keep is not None or self._agents is not None,
                max_filtered=max_filtered,
                max_failed=max_failed,
                formed=at.batches,
                settled=at.settled,
                counts=at.counts,
            )
            row = epoch_order(len(source), f"{self._seed} {at.first}" if shuffle else None)
            session = self._open(
                batching,
                source,
                lambda number: source.prompt(row(number if only is None else int(only[number]))),
                self._numbering(
                    "stream",
                    range(at.first, sys.maxsize) if only is None else only,
                    first_sample=first_sample,
                ),
                n=self._n - first_sample,
                sampling=self._sampling,
                score=score,
                keep=keep,
            )
            self._resume, self._streaming, self._shuffle = None, session, shuffle

        def peek() -> Ready:
            ready = self._peek(session, timeout)
            assert ready.account is not None
            delivery, failures = ready.delivery, ready.account.failures
            if delivery.error or (failures and not delivery.counts["delivered"]):
                cause = (
                    delivery.error
                    or f"no group was delivered; the first failed with: {failures[min(failures)]}"
                )
                counts = ", ".join(f"{count} {state}" for state, count in delivery.counts.items())
                session.taken = ready
                first_line, _, rest = cause.partition("\n")
                raise RolloutError(
                    f"{first_line} ({counts})\n{rest}".rstrip(), _finished(loop, session), failures
                )
            return ready

        def wait(count: int) -> bool:
            if self._pauser == get_ident():
                return False
            loop.run(runtime.wait_for(session, count), timeout, lambda: _late(loop, session, timeout))
            return True

        return Stream(session, loop, peek, wait, lambda: loop.post(lambda: runtime.drop(session)))

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON. Every batch that was yielded counts as trained on; all else will be issued again."""
        loop, runtime = self._started or self._start()
        at = self._resume
        if at is None and (session := self._streaming):
            taken, source = session.position, session.assembler.source
            at = Position(
                prompts=source.fingerprint,
                cells=source.cells_fingerprint,
                shuffle=self._shuffle,
                first=int(session.assembler.numbering.counts[0]),
                settled=taken.settled,
                batches=taken.number + 1,
                counts={state: count for state, count in taken.counts.items() if state != "pending"},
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
        """The next `stream` goes on from the state. Whatever weights the engines hold get its version number."""
        saved = read_state(state)
        require_same("seed", saved.seed, self._seed)
        require_same("n", saved.n, self._n)
        loop, runtime = self._start()
        with self._lock:
            if session := self._streaming:
                loop.call(lambda: runtime.drop(session))
            loop.call(lambda: setattr(runtime.pool.versions, "number", saved.weights))
            self._generated, self._resume, self._streaming = saved.generated, saved.stream, None
            # Version 1 numbered both kinds from 0. The stream's numbers are the ones that a run has stored.
            self._leading = saved.leading or (
                "stream" if saved.stream else "generate" if saved.generated else None
            )

    def _checked(self, sampling: Sampling | None, default: Sampling) -> Sampling:
        return checked_sampling(sampling, default, self._tokenizer is not None)

    def _numbering(
        self, kind: Kind, counts: Sequence[int], seed: int | None = None, first_sample: int = 0
    ) -> Numbering:
        self._leading = self._leading or kind
        return Numbering(
            kind=kind,
            counts=counts,
            seed=self._seed if seed is None else seed,
            seeded_from=0 if seed is None or not counts else counts[0],
            first_id=self._first_group,
            first_sample=first_sample,
            first_group=self._first_group + SECOND_KIND * (kind != self._leading),
        )

    def _open(
        self,
        batching: Batching,
        source: Source,
        prompt: Callable[[int], Prompt],
        numbering: Numbering,
        *,
        n: int,
        sampling: Sampling,
        score: GroupFunction | None,
        keep: GroupFunction | None = None,
    ) -> Session:
        loop, runtime = self._start()

        def open_session() -> Session:
            assembler = Assembler(
                source=source,
                numbering=numbering,
                n=n,
                baseline=batching.samples > n,
                agents=batching.agents,
                logprobs=runtime.pool.logprobs(sampling),
                tokenizer=self._tokenizer,
            )
            session = Session(
                batching,
                prompt=prompt,
                assembler=assembler,
                sampling=sampling,
                score=score,
                keep=keep,
                user=runtime.user,
                reading=runtime.reading(),
            )
            runtime.open(session)
            return session

        return loop.call(open_session)

    def _peek(self, session: Session, timeout: float | None, spent: float = 0.0) -> Ready:
        """Wait for the session's next batch. It counts as taken only once `session.taken` is set."""
        if self._pauser == get_ident():
            raise RolloutError("no batch can come inside a `paused` or `asleep` block")
        loop, runtime = self._start()
        accounts, stream = self._accounts, self._streaming

        async def wait() -> Ready | None:
            await runtime.wait_for(session)
            if ready := session.next_ready():
                accounts.close(ready, session, runtime, stream)
            return ready

        left = None if timeout is None else max(timeout - spent, 0)
        ready = loop.run(wait(), left, lambda: _late(loop, session, timeout))
        if ready is None and session.batching.ended:
            raise RolloutError("this stream is closed: it has failed, or another was opened")
        if ready is None:
            raise RolloutError(str(session.error or runtime.pool.outage), _finished(loop, session))
        if ready.batch is None:
            ready.batch = session.assembler.batch(ready.groups)
        accounts.publish(ready)
        return ready


def _finished(loop: Loop, session: Session) -> Batch:
    return session.assembler.batch(loop.call(session.finished))


def _late(loop: Loop, session: Session, timeout: float | None) -> str:
    session.owner.overdue = True
    return f"waited {timeout:g} s for {loop.call(session.waiting_for)}"
