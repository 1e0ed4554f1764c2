"""What a rollout says of each batch: `metrics`, `failures`, `loads`, and its warnings."""

import logging
import threading
from dataclasses import replace

from tailrace.rollout.runtime import Runtime
from tailrace.rollout.scores import reward_metrics
from tailrace.rollout.session import Account, Ready, Session

log = logging.getLogger("tailrace")

SATURATED = 0.9  # `driver_busy`
SATURATED_SECONDS = 10.0  # a shorter stretch may be one burst


class Accounts:
    def __init__(self) -> None:
        self._latest = Account({}, {}, [])
        self._by_thread = threading.local()  # so that an evaluation cannot overwrite the training loop's
        self._saturated: float | None = 0.0  # seconds in a row; None once that has been said

    def latest(self) -> Account:
        return getattr(self._by_thread, "account", self._latest)

    def close(self, ready: Ready, session: Session, runtime: Runtime, stream: Session | None) -> None:
        """On the engines' loop: fill in a batch's account, as the user comes for it."""
        if ready.account is not None:
            return
        delivery, meter, before, after = (
            ready.delivery,
            runtime.meter,
            session.taken.reading,
            runtime.reading(),
        )
        assert before is not None
        metrics = meter.metrics(delivery, before, after)
        metrics |= reward_metrics(ready.groups) | session.scoring.take_metrics()
        group = session.assembler.numbering.group
        failures = {group(number): reason for number, reason in delivery.failures.items()}
        for number, reason in failures.items():
            first_line, *traceback = reason.split("\n")
            shown = "".join(f"\n  {ascii(line)[1:-1]}" for line in traceback)
            log.warning("group %d failed: %r%s", number, first_line, shown)
        self._watch(metrics)
        # An open stream's interval spans an evaluation, and so must its loads.
        beside = (
            stream is not None
            and stream is not session
            and (stream.next_ready() or not stream.batching.ended)
        )
        loads = meter.loads_since(before) if beside else meter.take_loads()
        ready.account = Account(metrics, failures, loads)
        # After an error, the groups since the last batch were never yielded, so a resumed run needs them.
        # The end of the data is no batch.
        position = replace(delivery, groups=[], number=delivery.number - (not delivery.groups))
        ready.position, ready.reading = (session.position, before) if delivery.error else (position, after)

    def publish(self, ready: Ready) -> None:
        """On the user's thread."""
        account, last = ready.account, self.latest()
        assert account is not None
        if not ready.delivery.groups and ready.delivery.number and last.metrics:
            # The end of the data changes only the counts and the failures.
            counts = {key: value for key, value in account.metrics.items() if key.startswith("prompts/")}
            account = Account(last.metrics | counts, last.failures | account.failures, last.loads)
        self._latest = self._by_thread.account = account

    def _watch(self, metrics: dict[str, float]) -> None:
        if self._saturated is None:
            return
        busy = metrics.get("driver_busy", 0.0)
        self._saturated = self._saturated + metrics["seconds"] if busy > SATURATED else 0.0
        if self._saturated > SATURATED_SECONDS:
            self._saturated = None
            log.warning(
                "the driver was busy for %.0f%% of the time, so the engines may be waiting for it. Move heavy "
                "rewards into a Scorer, start the servers with a larger --stream-interval, or share the engines "
                "among several rollouts in processes of their own",
                100 * busy,
            )
