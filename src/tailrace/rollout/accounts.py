"""What a rollout says of each batch: `metrics`, `failures`, `loads`, and its warnings."""

import logging
import threading
from dataclasses import replace

from tailrace.rollout.assemble import Samples
from tailrace.rollout.core.batching import Delivery
from tailrace.rollout.mixtures import MixedSource
from tailrace.rollout.runtime import Runtime
from tailrace.rollout.scores import reward_metrics
from tailrace.rollout.session import Account, Bookmark, Ready, Session
from tailrace.rollout.state import Selected

log = logging.getLogger("tailrace")

SATURATED = 0.9  # the `driver_busy` above which the driver is warned of
SATURATED_SECONDS = 10.0  # for this long in a row, since a shorter stretch may be one burst


class Accounts:
    def __init__(self) -> None:
        self.stream: Session | None = None  # the rollout's latest stream
        self._latest = Account({}, {}, [])
        self._by_thread = threading.local()  # so that an evaluation cannot overwrite the training loop's
        self._update_seconds: float | None = None  # the meter's total at the latest account
        self._saturated: float | None = 0.0  # seconds in a row; None once the warning has been given

    def latest(self) -> Account:
        return getattr(self._by_thread, "latest", self._latest)

    def close(self, ready: Ready, session: Session, runtime: Runtime, selected: Selected | None) -> None:
        """Give a batch its account and its bookmark, as the user comes for it. It runs on the engines' loop."""
        delivery, meter = ready.delivery, runtime.meter
        before, now = session.bookmark.reading, runtime.reading()
        if session is not self.stream:  # `generate` also reports the updates that came between the calls
            before = before._replace(work=replace(before.work, update_seconds=self._update_seconds))
        self._update_seconds = now.work.update_seconds
        metrics = meter.metrics(delivery, before, now)
        metrics |= reward_metrics(ready.groups) | session.scoring.take_metrics()
        if isinstance(source := session.assembler.source, MixedSource):
            metrics |= _source_metrics(source, ready.groups)
        if selected:
            metrics["prompts/rested"] = selected.passed - delivery.settled
        group = session.assembler.numbering.group
        failures = {group(number): reason for number, reason in delivery.failures.items()}
        for number, reason in failures.items():
            first_line, *traceback = reason.split("\n")
            shown = "".join(f"\n  {ascii(line)[1:-1]}" for line in traceback)
            log.warning("group %d failed: %r%s", number, first_line, shown)
        self._warn_if_saturated(metrics)
        # An evaluation beside an open stream leaves the loads in place, since the stream's next batch spans it.
        stream = self.stream
        beside = stream and stream is not session and (stream.next_ready() or not stream.batching.ended)
        loads = meter.loads_since(before) if beside else meter.take_loads()
        ready.account = Account(metrics, failures, loads)
        if delivery.error:  # the groups since the last batch were never yielded, so a resumed run needs them
            ready.bookmark = replace(session.bookmark)
        else:
            number = delivery.number - (not delivery.groups)  # the end of the data is no batch
            ready.bookmark = Bookmark(replace(delivery, groups=[], number=number), now, selected)

    def publish(self, delivery: Delivery, account: Account) -> None:
        """Make an account the calling thread's latest."""
        last = self.latest()
        if not delivery.groups and delivery.number and last.metrics:
            # The end of the data changes only the counts and the failures.
            counts = {key: value for key, value in account.metrics.items() if key.startswith("prompts/")}
            account = Account(last.metrics | counts, last.failures | account.failures, last.loads)
        self._latest = self._by_thread.latest = account

    def _warn_if_saturated(self, metrics: dict[str, float]) -> None:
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


def _source_metrics(source: MixedSource, groups: list[Samples]) -> dict[str, float]:
    by_source: dict[str, list[Samples]] = {name: [] for name in source.mixture.sources}
    for samples in groups:
        by_source[source.mixture.locate(samples.group.prompt.row)[0]].append(samples)
    metrics: dict[str, float] = {}
    for name, own in by_source.items():
        found = {"groups": len(own), **reward_metrics(own)}
        if lengths := [one.length for samples in own for one in samples.group.results]:
            found["length/mean"] = sum(lengths) / len(lengths)
        metrics |= {f"source/{name}/{key}": value for key, value in found.items()}
    return metrics
