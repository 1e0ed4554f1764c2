"""An add is all or nothing, wherever it is cut short."""

import errno
import itertools
import os
import resource
import shutil
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd
import pytest

import tailrace.runs
from tailrace.batch import files as batch_files
from tailrace.runs import Run, RunReader
from tailrace.runs.revisable import RevisableRun

ANSWERS = [None, 4, "four"]  # each of which has the earlier shards written again


def add(run, rows):
    number = run.batches
    answers = [ANSWERS[min(number, 2)]] * 2
    run.add(rows(number, answer=answers), metrics={"time": number}, loads=[(0, 0, 1)] * 300, state=number)


def groups(folder):
    table = pd.read_parquet(folder / "samples")
    return list(table["group"][::2]) if len(table) else []


def check_and_continue(folder, rows):
    """Returns how many batches the folder held."""
    seen = groups(folder) if (folder / "samples").exists() else None
    read = len(list(RunReader(folder).shards())) if (folder / "run.json").exists() else 0
    with Run(folder) as run:
        held = run.batches
        assert seen in (None, list(range(held)))
        assert (read, run.state) == (held, held - 1 if held else None)
        add(run, rows)
    assert groups(folder) == list(range(held + 1))
    assert sorted(path.name for path in folder.iterdir()) == ["journal.jsonl", "run.json", "samples"]
    return held


@contextmanager
def copied_at_each_line(folder, label=lambda: None):
    """A kill leaves the files as they are at that moment, so a copy stands for it. Keys begin with `label()`."""
    copies = {}
    homes = (*tailrace.runs.__path__, batch_files.__file__)

    def trace(frame, *_):
        if not frame.f_code.co_filename.startswith(homes):
            return None
        files = (label(), *sorted((path, path.stat().st_size) for path in folder.rglob("*")))
        if folder.exists() and files not in copies:
            copies[files] = shutil.copytree(folder, folder.with_name(str(len(copies))))
        return trace

    tracer = sys.gettrace()
    sys.settrace(trace)
    try:
        yield copies
    finally:
        sys.settrace(tracer)


def test_a_kill_at_any_line(tmp_path, rows):
    completed = 0
    with copied_at_each_line(tmp_path / "run", lambda: completed) as copies, Run(tmp_path / "run") as run:
        for _ in ANSWERS:
            add(run, rows)
            completed += 1
    assert sum(not (copy / "samples").exists() and files[0] > 0 for files, copy in copies.items()) == 2
    for (added, *_), copy in copies.items():
        assert check_and_continue(copy, rows) - added in (0, 1)


def test_a_kill_at_any_line_of_a_rewrite_leaves_settings_and_samples_that_agree(tmp_path, rows):
    with RevisableRun(tmp_path / "run", settings={"reward": 1}) as run:
        for group in range(2):
            run.add(rows(group, reward=[1, 1]), metrics={})
        with copied_at_each_line(run.path) as copies:
            run.rewrite(lambda shard: shard.with_columns(reward=[2, 2]), lambda: {"reward": 2})
    outcomes = set()
    for copy in copies.values():
        reader = RunReader(copy)
        expected = [reader.settings["reward"]] * 4
        assert [cell for shard in reader.shards() for cell in shard["reward"].to_pylist()] == expected
        Run(copy, settings=reader.settings).close()
        assert pd.read_parquet(copy / "samples")["reward"].tolist() == expected
        outcomes.add(expected[0])
    assert outcomes == {1, 2}


@pytest.mark.parametrize("missing", [1, 2, 500])
def test_a_kill_in_the_middle_of_an_entry(tmp_path, rows, missing):
    with Run(tmp_path) as run:
        add(run, rows)
        run.add(rows(1).take([]), metrics={}, loads=[(0, 0, 1)] * 300, state=1)
    os.truncate(tmp_path / "journal.jsonl", (tmp_path / "journal.jsonl").stat().st_size - missing)
    assert check_and_continue(tmp_path, rows) == 1


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_fault_in_any_call_undoes_the_add(tmp_path, rows, monkeypatch, fault):
    for failing in itertools.count():
        calls = itertools.count()

        def faulty(function, failing=failing, calls=calls):
            def call(*args, **options):
                if next(calls) == failing:
                    raise fault
                return function(*args, **options)

            return call

        with Run(tmp_path / str(failing)) as run:
            add(run, rows)
            with monkeypatch.context() as patch, suppress(type(fault)):
                for owner, name in [(os, "fsync"), (os, "rename"), (os, "replace"), (Path, "open")]:
                    patch.setattr(owner, name, faulty(getattr(owner, name)))
                add(run, rows)
            if run.batches == 2:
                break
            assert (groups(run.path), run.state) == ([0], 0)
            add(run, rows)
        assert check_and_continue(run.path, rows) == 2
    assert failing > 10


def test_a_disk_that_fills_at_any_size(tmp_path, rows):
    limits, outcomes = resource.getrlimit(resource.RLIMIT_FSIZE), set()
    for size in range(0, 9000, 500):
        with Run(tmp_path / str(size)) as run:
            add(run, rows)
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
            try:
                with suppress(OSError):
                    add(run, rows)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert check_and_continue(run.path, rows) == run.batches
        outcomes.add(run.batches)
    assert outcomes == {1, 2}
