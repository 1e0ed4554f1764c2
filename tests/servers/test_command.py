"""`tailrace rollout` as a process of its own, on fake servers."""

import json
import math
import signal

import pytest
from fake_servers import FakeSGLang, FakeVLLM
from servers import tool_agents

import tailrace as tr

pytestmark = pytest.mark.slow

AGENTS = tool_agents.__file__


@pytest.fixture
def servers():
    with FakeVLLM(max_sequences=32) as vllm, FakeSGLang(max_sequences=32) as sglang:
        yield vllm, sglang


def start_and_stall(job, servers, *more):
    """Return once the job is stuck about halfway, with the servers well again for later requests."""
    for server in servers:
        server.quota = server.calls.get(server.GENERATE, 0) + job.rows * job.n // (2 * len(servers))
    job.start(*more)
    job.until(lambda: all(one.calls.get(one.GENERATE, 0) >= one.quota + one.max_sequences for one in servers))
    for server in servers:
        server.quota = math.inf


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_both_kinds_share_a_job_and_a_second_run_has_nothing_to_do(job, servers):
    job.prepare(servers, 40)
    status, out, _ = job.run()
    assert (status, json.loads(out)["samples"]) == (0, 160)
    assert all(engine["tokens"] for engine in json.loads(out)["engines"])
    assert job.is_complete()
    calls = [dict(server.calls) for server in servers]
    assert job.run()[0] == 0
    assert [server.calls for server in servers] == calls


def test_logprobs_of_different_kinds_are_not_mixed(job, servers):
    job.prepare(servers, 24)
    status, _, errors = job.run("--temperature", 0.7)
    assert status == 2
    assert "after_temperature and raw" in errors
    job.prepare(servers[:1], 24)
    start_and_stall(job, servers[:1], "--temperature", 0.7)
    job.wait(signal.SIGINT)
    shards = job.shards()
    job.prepare(servers[1:], 24)
    status, _, errors = job.run("--temperature", 0.7)
    assert (status, job.shards()) == (2, shards)
    assert "holds raw logprobs" in errors


def test_ctrl_c_stops_the_servers_and_the_same_command_finishes(job, servers):
    job.prepare(servers, 40)
    start_and_stall(job, servers)
    status, _, errors = job.wait(signal.SIGINT)
    assert status == 130
    assert "Traceback" not in errors
    assert not any(server.running for server in servers)
    assert 0 < len(job.samples()) < 160
    assert job.run()[0] == 0
    assert job.is_complete()


def test_a_run_that_is_killed_as_it_grows_keeps_its_samples_and_has_none_twice(job, servers):
    score = ["--score", "number", "--answer-column", "row"]
    job.prepare(servers, 80, n=2)
    assert job.run(*score)[0] == 0
    first, shards = job.samples(), len(job.shards())
    start_and_stall(job, servers, *score, "-n", 4)
    job.until(lambda: len(job.shards()) > shards)
    assert job.wait(signal.SIGKILL)[0] == -signal.SIGKILL
    halfway = job.samples()
    assert first.items() < halfway.items() and len(halfway) < 320
    job.prepare(servers, 80, n=4)
    status, out, _ = job.run(*score)
    assert (status, json.loads(out)["rewarded"], job.is_complete()) == (0, 320, True)
    assert halfway.items() < job.samples().items()


@pytest.mark.parametrize("limit", [2_000, 20_000], ids=["in a shard", "in the journal"])
def test_after_a_full_disk_the_same_command_finishes(job, servers, limit):
    """A limit on the size of files stands for the disk."""
    job.prepare(servers, 120 if limit == 20_000 else 16)
    status, _, errors = job.run(file_limit=limit)
    assert (status, errors.partition("tailrace: ")[2].count("\n")) == (1, 1)
    assert "File too large" in errors
    assert bool(job.samples()) == (limit == 20_000)
    assert job.run()[0] == 0
    assert job.is_complete()


def test_a_folder_with_another_job_or_another_writer_is_left_alone(job, servers):
    job.prepare(servers, 8)
    assert job.run()[0] == 0
    before = contents(job.out)
    status, _, errors = job.run("--seed", 1)
    assert (status, "seed" in errors) == (2, True)
    with tr.Run(job.out, settings=json.loads((job.out / "run.json").read_text())["settings"]):
        status, _, errors = job.run()
    assert (status, "another" in errors) == (2, True)
    job.prompts.write_text(job.prompts.read_text().replace("row 3", "row three"))
    status, _, errors = job.run()
    assert (status, "prompts" in errors) == (2, True)
    assert contents(job.out) == before


def test_with_every_server_gone_it_stops_and_keeps_what_finished(job, servers):
    job.prepare(servers, 40)
    start_and_stall(job, servers, "--patience", 2)
    for server in servers:
        server.die()
    status, _, errors = job.wait()
    assert status == 1
    assert "no engine has served for 2 s" in errors
    kept = job.samples()
    assert kept
    status, _, errors = job.run()
    assert (status, errors.partition("tailrace: ")[2].count("\n")) == (1, 1)
    assert "the connection failed" in errors
    for server in servers:
        server.revive()
    assert job.run()[0] == 0
    assert job.is_complete()
    assert kept.items() <= job.samples().items()


def test_failed_prompts_show_in_the_exit_status_and_are_tried_again(job):
    with FakeVLLM() as server:
        job.prepare([server], 102, n=1)
        server.context = len("user:row 100\nassistant:") + 1  # no room after rows 100 and 101
        status, out, errors = job.run()
        assert (status, json.loads(out)["failed"], json.loads(out)["samples"]) == (1, 2, 100)
        assert "2 of 102 prompts failed" in errors
        server.context = 256
        status, out, _ = job.run()
        assert (status, json.loads(out)["samples"]) == (0, 102)


def test_a_server_that_is_down_at_the_start_is_named_and_the_others_do_the_job(job, servers):
    job.prepare(servers, 8)
    servers[0].die()
    status, _, errors = job.run()
    assert (status, job.is_complete()) == (0, True)
    assert "engine 0 is out of service" in errors and f"{servers[0].url}: the connection failed" in errors


def test_a_server_that_holds_another_model_is_named(job):
    with FakeSGLang() as server:
        server.weights = server.cached = "/models/another"
        job.prepare([server], 1)
        assert "a server holds '/models/another'" in job.run()[2]


def test_the_summary_counts_episodes_and_what_the_model_wrote(job, servers):
    job.prepare(servers, 8, n=1)
    status, out, errors = job.run("--agent", f"{AGENTS}:agent")
    summary, rows = json.loads(out), job.stored()
    assert (status, "an agent may print" in errors) == (0, True)
    assert (summary["samples"], summary["rows"], summary["failed"], summary["skipped"]) == (8, 10, 0, 0)
    lengths = [sum(sum(row["response_mask"]) for row in one) for one in tool_agents.check(job).values()]
    assert summary["tokens"] == sum(lengths) < sum(len(row["response_ids"]) for row in rows)
    assert sum(engine["tokens"] for engine in summary["engines"]) == sum(lengths)
    assert (len(summary["engines"]), summary["lengths"]["max"]) == (2, max(lengths))
    assert sum(summary["finish_reasons"].values()) == 8
    assert summary["turns"] == {"mean": 1.5, "max": 3}
    assert summary["reward"] == 2 / 8  # by rows it would be 4 / 10
    assert 0 < summary["tool_seconds"]["mean"] < summary["tool_seconds"]["max"]

    job.arguments.remove("--json")
    out = job.run("--agent", f"{AGENTS}:agent")[1]
    assert all(
        text in out for text in ("8 episodes, ", "Turns: mean 1.50, max 3", "reward: 0.25 ", "10 rows for")
    )


def test_a_crashed_agent_fails_its_prompt_and_the_same_command_finishes(job, servers):
    job.prepare(servers, 16, n=1)
    (crash := job.out.with_name("crash")).touch()
    status, out, errors = job.run("--agent", f"{AGENTS}:crashing")
    assert (status, json.loads(out)["samples"], json.loads(out)["failed"]) == (1, 15, 1)
    assert "episode s6-0" in errors and "the sandbox is gone" in errors
    kept = tool_agents.check(job)
    crash.unlink()
    status, out, _ = job.run("--agent", f"{AGENTS}:crashing")
    assert (status, json.loads(out)["samples"], json.loads(out)["rows"]) == (0, 16, 20)
    assert kept.items() < tool_agents.check(job).items()


def test_the_agent_and_its_limits_are_settings_only_when_given(job, servers):
    def settings():
        return json.loads((job.out / "run.json").read_text())["settings"]

    job.prepare(servers, 4, n=1)
    agent = ["--agent", f"{AGENTS}:agent"]
    assert job.run()[0] == 0
    plain = settings()
    assert (
        " ".join(plain)
        == "prompts rows model n seed max_new_tokens temperature top_p top_k stop_tokens ignore_eos"
    )
    status, _, errors = job.run(*agent)
    assert (status, "agent is unset there" in errors) == (2, True)

    job.out = job.out.with_name("episodes")
    job.prepare(servers, 4, n=1)
    status, out, _ = job.run(*agent, "--max-turns", 2, "--limit-reward", -1, "--open-episodes", 2)
    assert settings() == plain | {"agent": agent[1], "max_turns": 2, "limit_reward": -1}
    assert (json.loads(out)["finish_reasons"]["turns"], json.loads(out)["reward"]) == (1, -1 / 4)
    assert job.run(*agent, "--max-turns", 2, "--limit-reward", -1)[0] == 0
    status, _, errors = job.run(*agent, "--max-turns", 3, "--limit-reward", -1)
    assert (status, "max_turns is 2 there and 3 here" in errors) == (2, True)


@pytest.mark.parametrize(("agent", "reward"), [("unscored", None), ("agent", 0)])
def test_neither_a_prompts_reward_nor_a_limits_passes_for_the_agents(job, servers, agent, reward):
    job.prepare(servers, 12, n=1)
    job.prompts.write_text(job.prompts.read_text().replace('"row": ', '"reward": 9, "row": '))
    status, out, _ = job.run("--agent", f"{AGENTS}:{agent}", "--max-turns", 2, "--limit", 6)
    assert (status, json.loads(out).get("reward")) == (0, reward)
