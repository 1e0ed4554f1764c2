"""How busy the engines are. A shell supplies the time, real or virtual."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tailrace.rollout.core.batching import Delivery
from tailrace.rollout.core.records import EngineState, Outcome

Load = tuple[float, int, int]  # seconds, an engine, and the samples that it runs from then on

HISTORY = 200_000  # changes of load kept for a report; more are thinned out

# Dense bfloat16 TFLOP/s from the makers' data sheets. The first name found in a device's name counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H800": 989, "H200": 989, "H20": 148,
    "GB200": 2500, "B200": 2250, "A100": 312, "A800": 312, "A10": 125,
    "L40S": 362, "L40": 181, "L4": 121, "RTX 4090": 165, "MI300X": 1307,
}  # fmt: skip


def peak_flops(device: str | None) -> float | None:
    words = f" {(device or '').replace('-', ' ')} "
    return next((tflops * 1e12 for name, tflops in PEAK_TFLOPS.items() if f" {name} " in words), None)


@dataclass(slots=True)
class Work:
    """Running totals of what the engines have reported. The shell adds to them."""

    prefill_tokens: int = 0
    cached_tokens: int = 0
    steps: int = 0  # a forward pass counts once for each sample in it
    step_tokens: int = 0  # what those steps gave, which leaves out engines that do not report steps
    update_seconds: float | None = None  # for which updates of the weights have kept the engines idle

    def metrics(self, before: "Work") -> dict[str, float]:
        """The metrics that the engines' reports allow, for the time since `before`."""
        metrics: dict[str, float] = {}
        prefill = self.prefill_tokens - before.prefill_tokens
        cached = self.cached_tokens - before.cached_tokens
        if self.prefill_tokens or self.cached_tokens:
            metrics |= {"prefill_tokens": prefill, "cached_tokens": cached}
        if prefill or cached:
            metrics["cached_share"] = cached / (prefill + cached)
        if steps := self.steps - before.steps:
            metrics["tokens_per_step"] = (self.step_tokens - before.step_tokens) / steps
        if self.update_seconds is not None:
            metrics["weights/idle_seconds"] = self.update_seconds - (before.update_seconds or 0)
        return metrics


class Reading(NamedTuple):
    """The meter's totals at one moment. A batch's metrics come from the difference of two."""

    time: float
    idle: list[float]  # seconds with nothing to run, for each engine
    generated: list[int]
    work: Work
    waited: float | None = None  # seconds in which the engines' loop had nothing to do; None in virtual time


class Meter:
    def __init__(self, engines: Sequence[EngineState], now: float, peak: float | None = None) -> None:
        self._engines, self._peak, self._began = engines, peak, now
        self._idle = dict.fromkeys(engines, 0.0)
        self._idle_since = dict.fromkeys(engines, now)
        self._loads: list[Load] = []
        self.work = Work()

    def observe(self, engine: EngineState, now: float) -> None:
        """An engine is new or removed, or its running samples have changed."""
        self._idle[engine] = self._idle.get(engine, 0.0) + now - self._idle_since.pop(engine, now)
        if not engine.running and not engine.removed:
            self._idle_since[engine] = now
        self._loads.append((now - self._began, engine.index, len(engine.running)))
        if len(self._loads) > HISTORY:
            self._thin()

    def read(self, now: float, waited: float | None = None) -> Reading:
        idle = [
            self._idle.get(engine, 0.0) + now - self._idle_since.get(engine, now) for engine in self._engines
        ]
        generated = [engine.generated for engine in self._engines]
        return Reading(now - self._began, idle, generated, replace(self.work), waited)

    def take_loads(self) -> list[Load]:
        """Each change of load since the last call."""
        loads, self._loads = self._loads, []
        return loads

    def loads_since(self, reading: Reading) -> list[Load]:
        """The changes of load after a reading, which `take_loads` will still give."""
        return self._loads[bisect_left(self._loads, (reading.time,)) :]

    def metrics(self, delivery: Delivery, before: Reading, after: Reading) -> dict[str, float]:
        """A flat account of a batch, and of what the engines did between two readings."""
        samples = [one for group in delivery.groups for one in group.results]
        lengths = np.array([sample.length for sample in samples] or [0])
        ages = [delivery.number - (group.started or 0) for group in delivery.groups] or [0]
        seconds = after.time - before.time
        per_second = 1 / seconds if seconds > 0 else 0.0
        engines, added = self._engines[: len(after.idle)], [0] * (len(after.idle) - len(before.idle))
        idle = (np.subtract(after.idle, before.idle + added) * per_second).clip(0, 1).tolist()
        shares = {engine.index: idle[engine.index] for engine in engines if not engine.removed}
        generated = np.subtract(after.generated, before.generated + added)
        reasons = Counter(sample.finish_reason for sample in samples)
        p50, p90, p99 = np.percentile(lengths, [50, 90, 99]).tolist()
        metrics: dict[str, float] = {
            "batch": delivery.number,
            "samples": len(samples),
            "tokens": int(lengths.sum()),
            "generated_tokens": int(generated.sum()),
            **after.work.metrics(before.work),
            "time": after.time,
            "seconds": seconds,
            "tokens_per_second": int(lengths.sum()) * per_second,
            "idle_share": sum(shares.values()) / max(len(shares), 1),
            **{f"idle_share/{index}": share for index, share in shares.items()},
            "length/mean": float(lengths.mean()),
            "length/p50": p50,
            "length/p90": p90,
            "length/p99": p99,
            "length/max": int(lengths.max()),
            **{f"finish/{reason}": count for reason, count in {"stop": 0, "length": 0, **reasons}.items()},
            "staleness/mean": float(np.maximum(ages, 0).mean()),
            "staleness/max": max(0, *ages),
            "moves": sum(sample.moves for sample in samples),
            **{f"prompts/{state}": count for state, count in delivery.counts.items()},
        }
        if outcomes := [one for one in samples if isinstance(one, Outcome)]:
            metrics["turns/mean"] = sum(one.turns for one in outcomes) / len(outcomes)
            metrics["turns/max"] = max(one.turns for one in outcomes)
            metrics["tool_seconds/mean"] = sum(one.seconds for one in outcomes) / len(outcomes)
            metrics["tool_seconds/max"] = max(one.seconds for one in outcomes)
        if before.waited is not None and after.waited is not None and seconds > 0:
            metrics["driver_busy"] = min(max(1 - (after.waited - before.waited) / seconds, 0.0), 1.0)
        flops = [engine.specs.flops_per_token or 0 for engine in engines]
        peaks = [
            self._peak or peak_flops(engine.specs.device) or 0 for engine in engines if not engine.removed
        ]
        if peaks and all(flops) and all(peaks):
            metrics["mfu"] = float(generated @ flops) * per_second / sum(peaks)
        return metrics

    def _thin(self) -> None:
        """Cut the history to half or less: divide it into equal spans, and keep each engine's last load in each."""
        first, spans = self._loads[0][0], max(HISTORY // 2 // len(self._engines), 1)
        span = (self._loads[-1][0] - first) / spans or 1.0
        last = {(load[1], (load[0] - first) // span): load for load in self._loads}
        self._loads = sorted(last.values(), key=lambda load: load[0])
