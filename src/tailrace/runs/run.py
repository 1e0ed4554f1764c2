"""Writing a run folder.

A batch is added in three steps: its shard is drafted, its entry is appended to the journal, and the shard is
renamed into `samples`. The rename commits both, so pandas and the journal agree at every moment.
"""

import fcntl
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Self

import msgspec

from tailrace._dynamic import Json
from tailrace.errors import FormatError, InputError
from tailrace.runs import journal, layout
from tailrace.runs.journal import Entry, Load
from tailrace.runs.layout import Settings
from tailrace.runs.reader import check_shard

if TYPE_CHECKING:
    from tailrace.batch import Batch
    from tailrace.rollout.chain import Tokenizer


class Run:
    """A folder that records batches as they come, and goes on where it stopped when it is opened again.

        with tr.Run("runs/grpo", settings={"model": model}) as run:
            for batch in rollout.stream(prompts, groups=64):
                run.add(batch, metrics=rollout.metrics, state=rollout.state_dict())

    `settings` is plain JSON that says what is run. A folder that holds batches of other settings is refused.
    """

    def __init__(self, path: str | os.PathLike[str], *, settings: Mapping[str, Json] | None = None) -> None:
        if not isinstance(settings, Mapping | None):
            raise InputError(f"settings must be a dict, not {settings!r:.80}")
        wanted = journal.plain_json("settings", dict(settings or {}))
        self.path = Path(path)
        self._folder = self.path.absolute()
        self._lock, self._process = Lock(), os.getpid()
        self._size = self._batches = 0  # of the journal's lines that count: their bytes and their number
        self._sitting, self._end = 0, 0.0  # `_end` is that of the last batch, on the run's clock
        self._state: Json = None
        try:
            self._refuse_foreign()
            self._folder.mkdir(parents=True, exist_ok=True)
            self._journal = (self._folder / layout.JOURNAL).open("ab", buffering=0)
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}") from None
        try:
            self._lock_and_read(wanted)
        except BaseException:
            self._journal.close()
            raise
        self._origin = self._end  # of this sitting
        self._time = 0.0  # the latest `time` metric, on the rollout's own clock

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def state(self) -> Json:
        """The last state that was recorded, or None."""
        return journal.plain_json("state", self._state)

    @property
    def batches(self) -> int:
        """How many batches the folder holds."""
        return self._batches

    def add(
        self,
        batch: "Batch",
        *,
        metrics: Mapping[str, object],
        loads: Iterable[Load] = (),
        failures: Mapping[int, str] | None = None,
        state: Json = None,
        tokenizer: "Tokenizer | None" = None,
    ) -> None:
        """Record a batch with all that is given, or on an error none of it.

        `metrics`, `loads` and `failures` are as a `Rollout` gives them, with any numbers of your own. `state` is
        plain JSON to resume from. With a `tokenizer`, the samples get the decoded `response`, and episodes the
        `segments` from which the report shows their conversation.
        """
        from tailrace.runs import shards

        numbers, changes = journal.checked_metrics(metrics), journal.checked_loads(loads)
        reasons, state = journal.checked_failures(failures or {}), journal.plain_json("state", state)
        samples = shards.as_stored(batch, tokenizer)
        with self._lock:
            if self._journal.closed:
                raise InputError(f"the run in {self.path} is closed")
            entry = self._next_entry(len(samples), numbers, changes, reasons, state)
            line = journal.to_line(entry)
            name = layout.shard_name(entry.number)
            draft, shard = self._folder / layout.DRAFTS / name, self._folder / layout.SAMPLES / name
            self._clean_up()
            try:
                if entry.rows:
                    shards.draft(samples, draft, self._folder)
                self._append(line)
                if entry.rows:
                    draft.replace(shard)
                    layout.sync(shard.parent)
                    shutil.rmtree(draft.parent, ignore_errors=True)
            except BaseException:
                with suppress(OSError):  # the next add or opening tries again
                    self._clean_up()
                raise
            self._advance(entry, self._size + len(line))

    def close(self) -> None:
        """Release the folder for another writer."""
        with self._lock:
            if not self._journal.closed:
                # A fork shares the lock. The parent unlocks although a fork lives on, and a fork never unlocks.
                if os.getpid() == self._process:
                    fcntl.flock(self._journal, fcntl.LOCK_UN)
                self._journal.close()

    def _refuse_foreign(self) -> None:
        """Refuse a folder that is neither empty nor a run's, before anything is made in it."""
        folder, entries = self._folder, self._folder / layout.JOURNAL
        if (folder / layout.HEADER).exists():
            layout.read_settings(self.path)
            if not entries.exists():
                raise FormatError(f"{self.path} is damaged: it has no {layout.JOURNAL}")
        elif folder.exists():
            # A first opening that was cut short leaves an empty journal, and perhaps a draft.
            is_begun = entries.exists() and not entries.stat().st_size
            ours = {layout.JOURNAL, layout.DRAFTS} if is_begun else set()
            if others := sorted({path.name for path in folder.iterdir()} - ours):
                raise InputError(f"{self.path} is not empty, and not a run folder: it holds {others[0]!r}")

    def _lock_and_read(self, settings: Settings) -> None:
        try:
            fcntl.flock(self._journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{self.path} is being written by another process, or another Run") from None
        held = layout.read_settings(self.path) if (self._folder / layout.HEADER).exists() else None
        known = set()
        for entry, size in journal.read(self.path):
            check_shard(self.path, entry)
            self._advance(entry, size)
            self._sitting = entry.sitting + 1
            known.add(layout.shard_name(entry.number))
        found = {path.name for path in layout.shards_folder(self._folder).glob("[!._]*.parquet")}
        if strays := sorted(found - known):
            raise FormatError(
                f"{self.path} is damaged: the journal has no entry for {layout.SAMPLES}/{strays[0]}"
            )
        if held != settings:
            if self._batches:
                causes = "; ".join(layout.differences(held or {}, settings).values())
                raise InputError(f"{self.path} holds a run with other settings: {causes}")
            layout.write_settings(self._folder, settings)
        self._clean_up()

    def _clean_up(self) -> None:
        """Undo an unfinished add: its shard before its entry, so that no shard is ever without one."""
        samples, drafts = self._folder / layout.SAMPLES, self._folder / layout.DRAFTS
        layout.finish_swap(self._folder)
        (samples / layout.shard_name(self._batches)).unlink(missing_ok=True)
        self._journal.truncate(self._size)
        shutil.rmtree(drafts, ignore_errors=True)
        samples.mkdir(exist_ok=True)

    def _append(self, line: bytes) -> None:
        rest = memoryview(line)
        while rest:
            rest = rest[self._journal.write(rest) :]
        os.fsync(self._journal.fileno())

    def _advance(self, entry: Entry, size: int) -> None:
        state = self._state if entry.state is None else entry.state
        self._end, self._size, self._batches, self._state = entry.end, size, entry.number + 1, state

    def _next_entry(
        self, rows: int, metrics: dict[str, float], loads: list[Load], failures: dict[int, str], state: Json
    ) -> Entry:
        """With its times on the run's clock: after a sitting that ended at 10 s, a `time` of 3 is stored as 13."""
        if "time" in metrics:
            if metrics["time"] < self._time:  # a new Rollout has taken over
                self._sitting, self._origin = self._sitting + 1, self._end
            self._time = metrics["time"]
            metrics = {**metrics, "time": self._origin + self._time}
        loads = [(round(self._origin + time, 6), engine, running) for time, engine, running in loads]
        return Entry(
            number=self._batches,
            rows=rows,
            sitting=self._sitting,
            end=max(self._end, metrics.get("time", 0.0), *(time for time, _, _ in loads)),
            metrics=metrics,
            failures=failures,
            state=state,
            loads_json=msgspec.Raw(msgspec.json.encode(loads)),
        )
