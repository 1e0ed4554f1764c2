import json
import random
import sys

import pandas as pd
import pytest
import tiny

import tailrace as tr
from tailrace import cli
from tailrace.rollout.engine import Result


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tailrace", *map(str, arguments)])
        with pytest.raises(SystemExit) as exited:
            cli.main()
        return (exited.value.code or 0, *capsys.readouterr())

    return run


class Command:
    """`tailrace rollout` in this process, on engines that write `reply(random)` with each request's seed."""

    def __init__(self, run, folder, model):
        self._run, self._folder, self._model = run, folder, model
        self.seeds, self.starts = [], 0
        self.reply = lambda random: (
            f"say {random.randrange(3)}.{random.randrange(10**6)} so {random.randrange(3)}"
        )
        self.write(*({"question": f"row {row}", "answer": row % 3, "other": 1} for row in range(6)))

    def write(self, *rows):
        (self._folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def __call__(self, *options, out="run"):
        self.seeds, self.starts = [], 0
        outcome = self._run("rollout", "prompts.jsonl", "--model", self._model, "--out", out, *options)
        for path in self._folder.glob("*.py"):  # a new process would import them afresh
            sys.modules.pop(path.stem, None)
        return outcome

    def summary(self, *options, out="run", status=0):
        found, printed, errors = self(*options, "--json", out=out)
        assert found == status, errors
        return json.loads(printed)

    def samples(self, out="run"):
        samples = pd.read_parquet(self._folder / out / "samples").set_index("id").sort_index()
        assert samples.index.is_unique
        return samples

    def files(self):
        return {path: path.read_bytes() for path in (self._folder / "run").rglob("*") if path.is_file()}


@pytest.fixture
def command(run, tmp_path, tiny_model, monkeypatch):
    command = Command(run, tmp_path, tiny_model)

    class Scripted(tr.engines.Simulated):
        async def start(self, **place):
            command.starts += 1
            return await super().start(**place)

        async def generate(self, request):
            command.seeds.append(request.seed)
            tokens = [*map(tiny.WORDS.index, command.reply(random.Random(request.seed))), tiny.END]
            kept, reason = tokens[: request.budget], "stop" if len(tokens) <= request.budget else "length"
            yield Result(tokens=kept, logprobs=[-1.0] * len(kept), finish_reason=reason)

    Scripted.virtual = False
    monkeypatch.setattr(
        "tailrace.cli.rollout.Local", lambda *_, **__: Scripted(lambda *_: 1, max_sequences=8)
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return command
