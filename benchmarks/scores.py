"""A Scorer through a rollout whose engines answer at once: its own cost, and math-verify with injected faults.

python benchmarks/scores.py [GSM8K's test.jsonl]

The responses are GSM8K's own solutions, half of them with a wrong last line, so every reward is known beforehand.
"""

import ctypes
import json
import subprocess
import sys
import time
import uuid
from pathlib import Path

import numpy as np
import psutil
from targets import exit_with

import tailrace as tr
from tailrace.engines import Engine, Result

N, GROUPS, BATCHES = 8, 125, 10
HANGS, CRASHES = 17, 59  # which of every 100 samples
LOST = -1.0


class Instant(Engine):
    def __init__(self, respond):
        self.respond = respond

    async def generate(self, request):
        tokens = self.respond(request.tokens)
        yield Result(tokens=tokens, logprobs=[-1.0] * len(tokens), finish_reason="stop")


class Bytes:
    """A tokenizer with a token for each byte."""

    def decode(self, tokens, **_):
        return bytes(tokens).decode(errors="replace")


def trivial():
    prompts = np.random.default_rng(0).integers(0, 32_000, (4096, 64)).tolist()
    engines = [Instant(lambda _: list(range(64))) for _ in range(8)]
    with tr.Rollout(engines, n=N, max_staleness=1) as rollout:
        began = time.perf_counter()
        samples = sum(map(len, rollout.stream(prompts, groups=128, score=tr.Scorer(lambda sample: 1.0))))
        rate = samples / (time.perf_counter() - began)
    print(f"A trivial Scorer, start-up included, 64-token prompts and responses: {rate:,.0f} samples/s")


def with_faults(path):
    from math_verify import parse, verify

    problems = [json.loads(line)["answer"].split("#### ") for line in Path(path).read_text().splitlines()]
    problems = [problems[row % len(problems)] for row in range(GROUPS * BATCHES)]
    answers = [int(answer.replace(",", "")) for _, answer in problems]
    prompts = [{"prompt_ids": [row], "row": row, "answer": str(answer)} for row, answer in enumerate(answers)]
    mark = f"tailrace-{uuid.uuid4()}"  # names the processes that the reward leaves behind

    def respond(tokens):
        row = tokens[0]
        return list(f"{problems[row][0]}The answer is $\\boxed{{{answers[row] + row % 2}}}$.".encode())

    def correct(sample):
        fault = (sample["row"] * N + sample["sample"]) % 100
        if fault in (HANGS, CRASHES):
            subprocess.Popen([mark, "999"], executable="sleep", start_new_session=True)
            sum(range(10**15)) if fault == HANGS else ctypes.string_at(0)
        return verify(parse(sample["answer"]), parse(sample["response"]))

    before = set(psutil.Process().children(recursive=True))
    score = tr.Scorer(correct, processes=2, timeout=1, on_timeout=LOST)
    sampling = tr.Sampling(max_new_tokens=4096)
    rewards, delivered, timeouts, began = {}, 0, 0, time.perf_counter()
    with tr.Rollout(
        [Instant(respond)], n=N, tokenizer=Bytes(), sampling=sampling, max_staleness=1
    ) as rollout:
        for batch in rollout.stream(prompts, groups=GROUPS, score=score):
            delivered += len(batch)
            timeouts += rollout.metrics["score/timeouts"]
            rewards |= {int(row["row"]) * N + int(row["sample"]): float(row["reward"]) for row in batch}
    seconds = time.perf_counter() - began

    left = set(psutil.Process().children(recursive=True)) - before
    left |= {
        process for process in psutil.process_iter(["cmdline"]) if mark in (process.info["cmdline"] or ())
    }
    expected = {
        number: LOST if number % 100 in (HANGS, CRASHES) else float(number // N % 2 == 0)
        for number in range(len(prompts) * N)
    }
    wrong = sum(rewards.get(number) != reward for number, reward in expected.items())
    lost = list(rewards.values()).count(LOST)
    print(
        f"math-verify, 1% hanging and 1% crashing: {delivered:,} of {len(expected):,} samples in {seconds:.0f} s; "
        f"{lost} have on_timeout ({timeouts:.0f} timeouts), {wrong} an unexpected reward; {len(left)} processes left"
    )
    return delivered == len(expected) and not wrong and not left


def main():
    trivial()
    if len(sys.argv) < 2:
        print("Name GSM8K's test.jsonl to run math-verify too.")
    else:
        exit_with([("every sample has its reward, and no process is left", with_faults(sys.argv[1]))])


if __name__ == "__main__":
    main()
