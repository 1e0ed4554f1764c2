"""`launch`, with packages named vllm and sglang that serve a fake."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import tailrace as tr
from tailrace.engines import VLLM, SGLang
from tailrace.engines.servers.inside.tailrace_vllm import RequireKey

PROMPT = [0, 5, 6, 40]
both = pytest.mark.parametrize("kind", [VLLM, SGLang])
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands orphans to a supervisor")


class Notes:
    def __init__(self, folder):
        self.folder, self.args = folder, ["--notes", str(folder)]

    def all(self):
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob("*.json"))]

    def running(self):
        return [pid for note in self.all() for pid in note["pids"] if psutil.pid_exists(pid)]


@pytest.fixture
def notes(tmp_path, monkeypatch):
    platform = "class current_platform:\n  is_cpu = lambda: True\n  is_sleep_mode_available = lambda: False"
    modules = {
        "vllm/platforms.py": platform,
        "vllm/entrypoints/openai/api_server.py": "import fake_updates; fake_updates.serve('vllm')",
        "sglang/launch_server.py": "import fake_updates; fake_updates.serve('sglang')",
    }
    for name, text in modules.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    paths = [tmp_path, Path(__file__).parents[1], Path(tr.__file__).parents[1]]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)))
    return Notes(tmp_path)


def until(ready):
    deadline = time.monotonic() + 120
    while not ready():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@both
def test_it_serves_restarts_and_ends_with_the_rollout(kind, notes, monkeypatch, capsys, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    monkeypatch.setenv("RANK", "3")
    engine = kind.launch("tiny", devices=[2, 0], args=notes.args, lora_rank=4)
    assert (repr(engine), notes.all()) == (f"{kind.__name__}.launch('tiny')", [])
    with tr.Rollout([engine], n=2, patience=30) as rollout:
        assert len(rollout.generate([PROMPT])) == 2
        (note,) = notes.all()
        keys = [
            value
            for name, value in note["environment"].items()
            if name.endswith(("_API_KEY",)) and name.startswith(kind.__name__.upper())
        ]
        shown = " ".join(psutil.Process(note["pids"][0]).cmdline())
        assert keys and not any(key in shown for key in keys)
        assert "--host 127.0.0.1" in shown
        os.kill(note["pids"][0], signal.SIGKILL)
        assert len(rollout.generate([PROMPT])) == 2
        assert notes.running() == notes.all()[1]["pids"]
        assert keys[0] not in notes.all()[1]["environment"].values()
    assert not notes.running()
    assert (note["environment"]["CUDA_VISIBLE_DEVICES"], note["environment"].get("RANK")) == ("6,4", None)
    wanted = {
        VLLM: "--logprobs-mode processed_logprobs,--generation-config vllm,--enable-prompt-tokens-details,"
        "--no-enable-chunked-prefill,--tensor-parallel-size 2,--max-lora-rank 8",
        SGLang: "--incremental-streaming-output,--admin-api-key,--tp-size 2,--max-lora-rank 4",
    }
    assert all(flag in " ".join(note["argv"]) for flag in wanted[kind].split(","))
    assert " is starting (0 s): tiny" in capsys.readouterr().err
    assert "Its last lines:\nloading with the key ***" in caplog.text


@pytest.mark.slow
def test_a_call_waits_for_a_restart_that_takes_longer_than_patience(notes):
    with tr.Rollout([VLLM.launch("tiny", args=[*notes.args, "--fault", "slow"])], patience=3) as rollout:
        os.kill(notes.all()[0]["pids"][0], signal.SIGKILL)
        assert len(rollout.generate([PROMPT])) == 1 and len(notes.all()) == 2


def test_a_failed_start_shows_its_last_lines_and_the_first_cause(notes):
    with pytest.raises(tr.EngineError) as caught:
        tr.Rollout([SGLang.launch("tiny", args=[*notes.args, "--fault", "dies"])]).__enter__()
    said = str(caught.value)
    assert said.startswith(
        "SGLang exited with status 1. Its last lines:\nValueError: the first cause\n...\nfiller"
    )
    assert said.endswith("RuntimeError: the engine did not start")
    assert "\x1b" not in said
    assert not notes.running()


def test_a_start_has_a_deadline(notes):
    engine = VLLM.launch("tiny", args=[*notes.args, "--fault", "never"], start_timeout=0.5)
    with pytest.raises(tr.EngineError, match=r"not ready in start_timeout=0\.5 s"):
        asyncio.run(engine.start())
    assert not notes.running()


@both
def test_a_python_without_the_server_says_so(kind):
    with pytest.raises(tr.EngineError, match=f"(?i)has no {kind.__name__}: install it"):
        asyncio.run(kind.launch("tiny").start())


@pytest.mark.slow
def test_the_whole_tree_ends_after_kill_9(notes):
    args = [*notes.args, "--fault", "deaf"]
    code = f"import asyncio, tailrace as tr; e = tr.engines.SGLang.launch('tiny', args={args!r})\n"
    code += (
        "async def main(): await e.start(); print(flush=True); await asyncio.sleep(600)\nasyncio.run(main())"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as driver:
        assert driver.stdout.readline()
        assert len(notes.running()) == 2
        driver.kill()
    until(lambda: not notes.running())
    ranks = notes.all()[0]["environment"]["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"]
    until(lambda: not Path(ranks.removeprefix("file://")).parent.exists())


@pytest.mark.slow
def test_the_command_launches_one_for_each_gpu(notes, tiny_model, tmp_path, monkeypatch):
    from tailrace.cli.rollout import rollout

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (prompts := tmp_path / "prompts.jsonl").write_text('{"prompt": "a"}\n')
    given = {"sources": [prompts], "model": str(tiny_model), "out": tmp_path / "run", "n": 2}
    for options, words in [
        ({"launch": "other"}, "--launch must be one of"),
        ({"launch_args": "--x"}, "need --launch"),
        ({"launch": "vllm", "launch_args": "'"}, "cannot be split"),
    ]:
        with pytest.raises(tr.InputError, match=words):
            rollout(**given, **options)
    rollout(**given, launch="vllm", engines=2, dtype="float32", launch_args=f"--notes '{notes.folder}'")
    assert sorted(note["environment"]["CUDA_VISIBLE_DEVICES"] for note in notes.all()) == ["0", "1"]
    assert "float32" in notes.all()[0]["argv"]
    assert list((tmp_path / "run").glob("samples/*.parquet"))
    assert not notes.running()


def test_every_route_of_a_launched_vllm_wants_the_key(monkeypatch):
    async def status(headers):
        sent = []

        async def send(message):
            sent.append(message.get("status"))

        guard = RequireKey(lambda *_: send({"status": 200}))
        await guard({"type": "http", "path": "/collective_rpc", "headers": headers}, None, send)
        return sent[0]

    monkeypatch.setenv("VLLM_API_KEY", "key")
    given = [[], [(b"authorization", b"Bearer other")], [(b"authorization", b"Bearer key")]]
    assert [asyncio.run(status(headers)) for headers in given] == [401, 401, 200]


@both
def test_bad_arguments(kind, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    for options, words in [
        ({"model": None}, "model must"),
        ({"model": "--help"}, "model must"),
        ({"devices": 0}, "devices must"),
        ({"devices": [0, 0]}, "twice"),
        ({"devices": [1]}, "no device 1"),
        ({"python": "/no/such/python"}, "cannot be run"),
        ({"args": "--dtype float32"}, "args must be a list"),
        ({"args": ["--port=80"]}, "chooses --port itself"),
        ({"lora_rank": 0}, "lora_rank must"),
        ({"seeds": 0}, "seeds must"),
    ]:
        with pytest.raises(tr.InputError, match=words):
            kind.launch(**{"model": "tiny", **options})
