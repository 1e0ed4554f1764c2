"""The journal: a line of strict JSON for each batch.

A line counts once it has its newline and, if the batch has rows, its shard is in `samples`. Only the last
line may lack either.
"""

import json
import math
import numbers
import operator
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import msgspec

from tailrace._dynamic import Json
from tailrace.errors import FormatError, InputError
from tailrace.runs import layout

Load = tuple[float, int, int]  # seconds, engine, running samples


class Entry(msgspec.Struct, frozen=True, kw_only=True):
    """One batch's line. Its times are on the run's clock, which leaves out the breaks between sittings.

    A sitting is a stretch with one rollout. It begins, with idle engines, on opening and when `time` goes back.
    """

    number: int
    rows: int
    sitting: int
    end: float
    metrics: dict[str, int | float]
    failures: dict[int, str]
    state: Json
    loads_json: msgspec.Raw = msgspec.field(name="loads")  # most of a line, and seldom wanted

    @property
    def loads(self) -> list[Load]:
        try:
            return msgspec.json.decode(self.loads_json, type=list[Load])
        except msgspec.DecodeError as error:
            raise FormatError(f"the loads of batch {self.number} are damaged: {error}") from None


def to_line(entry: Entry) -> bytes:
    metrics = {
        name: value if math.isfinite(value) else json.dumps(value) for name, value in entry.metrics.items()
    }
    try:
        return msgspec.json.encode(msgspec.structs.replace(entry, metrics=metrics)) + b"\n"
    except UnicodeEncodeError as error:
        raise InputError(f"state and metrics must hold valid Unicode, not {error.object!r:.80}") from None


def read(folder: Path) -> Iterator[tuple[Entry, int]]:
    """Each entry that counts, with the size of the journal up to its end."""
    decoder = msgspec.json.Decoder(Entry, strict=False)  # which reads "NaN" as a float
    path = folder / layout.JOURNAL
    if not path.exists():
        raise FormatError(f"{folder} is damaged: it has no {layout.JOURNAL}")
    size, limit = 0, path.stat().st_size  # what a writer adds from now on is for the next reading
    with path.open("rb") as file:
        for number, line in enumerate(file):
            size += len(line)
            if size > limit or not line.endswith(b"\n"):
                return
            try:
                entry = decoder.decode(line)
            except (ValueError, RecursionError) as error:
                raise FormatError(f"{path} is damaged in line {number + 1}: {error}") from None
            if entry.number != number:
                raise FormatError(f"{path} is damaged: line {number + 1} holds batch {entry.number}")
            try:
                if entry.rows:
                    layout.open_shard(folder, number).close()
            except FileNotFoundError as error:
                if size == limit:
                    return
                raise FormatError(f"{folder} is damaged: {error.filename} is missing") from None
            yield entry, size


def plain_json(what: str, value: object) -> Json:
    """A copy of `value` as it will be read back. Refuses what JSON would change, except tuples."""

    def check_keys(part: object) -> None:
        if isinstance(part, dict):
            for key in part:
                if not isinstance(key, str):
                    raise TypeError(f"the key {key!r} is not a string")
        if isinstance(part, dict | list | tuple):
            for item in part.values() if isinstance(part, dict) else part:
                check_keys(item)

    try:
        text = json.dumps(value, allow_nan=False)
        check_keys(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{what} must be plain JSON: {error}") from None
    return json.loads(text)


def checked_metrics(metrics: Mapping[str, object]) -> dict[str, int | float]:
    if not isinstance(metrics, Mapping):
        raise InputError(f"metrics must be a dict of numbers, not {metrics!r:.80}")
    checked: dict[str, int | float] = {}
    for name, given in metrics.items():
        is_one_number = hasattr(given, "shape") and math.prod(given.shape) == 1  # in a tensor or an array
        value = given.item() if is_one_number and hasattr(given, "item") else given
        if not isinstance(name, str) or not isinstance(value, numbers.Real):
            raise InputError(f"metrics must map names to single numbers, not {name!r} to {given!r:.80}")
        checked[name] = int(value) if isinstance(value, numbers.Integral) else float(value)
    if not 0 <= checked.get("time", 0) < math.inf:
        raise InputError(
            f"the metric 'time' must be the seconds since the rollout began, not {checked['time']}"
        )
    return checked


def checked_loads(loads: Iterable[Load]) -> list[Load]:
    checked = []
    load: object = loads  # for the message, if `loads` cannot be iterated
    try:
        for load in loads:
            time, engine, running = load
            if not 0 <= time < math.inf or engine < 0 or running < 0:
                raise ValueError
            checked.append((float(time), operator.index(engine), operator.index(running)))
    except (TypeError, ValueError):
        raise InputError(
            f"loads must be a list of (seconds, engine, running), not with {load!r:.80}"
        ) from None
    return checked


def checked_failures(failures: Mapping[int, str]) -> dict[int, str]:
    try:
        return {
            operator.index(group): str(reason).encode(errors="backslashreplace").decode()
            for group, reason in failures.items()
        }
    except (TypeError, AttributeError):
        raise InputError(f"failures must map group numbers to reasons, not {failures!r:.80}") from None
