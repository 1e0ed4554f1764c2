"""The local engine's speed: with and without drafts, against vLLM's CPU build, and against an earlier commit.

    python benchmarks/generation.py [PROMPTS] [--only drafts vllm step turn]

Every side gets the same prompts, sampling and cores, one engine at a time. Loading and a warm-up are not timed.
A full batch is 8 prompts x 8 samples of up to 64 tokens. A tail is two samples whose six siblings have ended.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import transformers
from targets import exit_with

import tailrace as tr
from tailrace.engines import VLLM, Local, Request

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))
import loopback  # noqa: E402

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLING = tr.Sampling(max_new_tokens=256, temperature=0.7)
ROUNDS, TAILS = 3, 4
NGRAMS = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 2, "prompt_lookup_max": 6}
VLLM_SETTINGS = {"compiled": [], "ngram": ["--speculative-config", json.dumps(NGRAMS)]}
names, directions = itertools.count(), itertools.cycle([1, -1])


async def run(engine, prompts, seeds, budget=SAMPLING.max_new_tokens):
    """The results of a sample for each prompt and seed, and the seconds that all took."""

    async def one(prompt, seed):
        request = Request(id=f"r{next(names)}", tokens=prompt, budget=budget, seed=seed, sampling=SAMPLING)
        return [result async for result in engine.generate(request)]

    began = time.perf_counter()
    pairs = [(prompt, sum(prompt) * 100 + seed) for prompt in prompts for seed in seeds]
    with awake(engine):
        samples = await asyncio.gather(*itertools.starmap(one, pairs))
    return [result for results in samples for result in results], time.perf_counter() - began


def count(results):
    return sum(len(result.tokens) for result in results)


async def speeds(engines, prompts):
    """Each engine's tokens/s in a full batch and in a tail. They take turns, so that noise hits all alike."""
    runs, broken = {(name, load): [] for name in engines for load in ("warm-up", "full", "tail")}, set()

    async def each(load, batch, seeds, budget=SAMPLING.max_new_tokens):
        for name, engine in list(engines.items())[:: next(directions)]:
            try:
                runs[name, load] += [] if name in broken else [await run(engine, batch, seeds, budget)]
            except tr.EngineError:
                if isinstance(engine, Local):
                    raise
                broken.add(name)
                errors = [line for line in Path(engine.log).read_text().splitlines() if "Error:" in line]
                print(f"{name} failed on {len(batch) * len(seeds)} samples: {errors[-1:]}")

    for engine in engines.values():
        with awake(engine):
            await engine.start()
    # Only `Local` drafts from siblings that have ended, so only it needs to have sampled them.
    await run(engines["Local"], prompts[:TAILS], range(2, 8))
    await each("warm-up", [prompts[-1]], range(2), 24)
    for prompt in prompts[:TAILS]:
        await each("tail", [prompt], range(2))
    await each("warm-up", [prompts[-1][::-1]], range(64), 8)
    for first in range(TAILS, TAILS + 8 * ROUNDS, 8):
        batch = [prompts[index % len(prompts)] for index in range(first, first + 8)]
        await each("full", batch, range(first, first + 8), 64)
    found = {}
    for name, engine in engines.items():
        await engine.close()
        found[name], line = [], f"{name:<24}"
        for load in "full", "tail":
            results = [result for results, _ in runs[name, load] for result in results]
            found[name].append(count(results) / (sum(seconds for _, seconds in runs[name, load]) or 1))
            steps = sum(result.steps for result in results)
            line += f"{load} {found[name][-1]:6.1f} tokens/s"
            line += f" at {count(results) / steps:.2f} a step   " if steps else " " * 18
        print(line)
    return found


class Server(VLLM):
    """A vLLM that is frozen between its turns, since an idle one still spins."""

    def _body(self, *arguments):
        """Without a seed: seeds slow its sampler, and crash its CPU build when a prompt is read in chunks."""
        return super()._body(*arguments) | {"seed": None}

    @contextlib.contextmanager
    def awake(self):
        os.killpg(self.pid, signal.SIGCONT)
        try:
            yield
        finally:
            os.killpg(self.pid, signal.SIGSTOP)


def awake(engine):
    return engine.awake() if isinstance(engine, Server) else contextlib.nullcontext()


@contextlib.contextmanager
def vllm(dtype, arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--model {MODEL} --host 127.0.0.1 --port {port} --dtype {dtype} --max-model-len 1024"
    command = [ROOT / ".venv-vllm/bin/python", "-m", "vllm.entrypoints.openai.api_server", *options.split()]
    # By default it keeps a core for its front end, which on a small machine halves its speed.
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    settings = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": cores}
    settings["VLLM_HTTP_TIMEOUT_KEEP_ALIVE"] = "3600"  # or it would close its connections as it thaws
    with loopback.environment(), tempfile.NamedTemporaryFile("w+") as log:
        server = subprocess.Popen(
            [*command, "--max-num-seqs", "64", "--stream-interval", "16", *arguments],
            env=os.environ | settings,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            while "Application startup complete" not in (output := Path(log.name).read_text()):
                if server.poll() is not None:
                    sys.exit(f"vLLM did not start:\n{output[-3000:]}")
                time.sleep(1)
            time.sleep(1)  # it listens just after saying so
            engine = Server(f"http://127.0.0.1:{port}")
            engine.pid, engine.log = server.pid, log.name
            os.killpg(server.pid, signal.SIGSTOP)
            yield engine
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def step(prompts):
    """Print the seconds and tokens of whole on-policy steps, with whichever tailrace is on the path."""
    with tr.Rollout(
        [Local(MODEL, device="cpu") for _ in range(2)], n=8, sampling=SAMPLING, seed=0
    ) as rollout:
        rollout.generate([prompts[0][::-1]], sampling=tr.Sampling(max_new_tokens=8))
        began = time.perf_counter()
        tokens = sum(len(rollout.generate(prompts[at : at + 8])["response_ids"].values) for at in (0, 8))
        print(json.dumps([(time.perf_counter() - began) / 2, tokens // 2]))


def step_ratio(options):
    found = []
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", options.baseline, "src"])
        subprocess.run(["tar", "-xC", folder], input=archive, check=True)
        for name, root in (options.baseline, Path(folder)), ("this tree", ROOT):
            command = [sys.executable, __file__, options.prompts, "--child"]
            output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(root / "src")})
            seconds, tokens = json.loads(output)
            print(f"{name:<32} a step of 8 x 8 on two engines: {seconds:.1f} s for {tokens} tokens")
            found.append(tokens / seconds)
    return found[1] / found[0]


async def second_turn(prompt, reply):
    """How many tokens a second turn reads beyond its new ones."""
    engine = Local(MODEL, device="cpu")
    await engine.start()
    first, _ = await run(engine, [prompt], [0])
    history = prompt + [token for result in first for token in result.tokens]
    second, _ = await run(engine, [history + reply], [1], 1)
    await engine.close()
    read = sum(result.prefill_tokens for result in second)
    print(f"a second turn of {len(history) + len(reply)} tokens, {len(reply)} of them new, reads {read}")
    return read - len(reply)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompts", nargs="?", default=ROOT / "examples/prompts.jsonl")
    parts = ["drafts", "vllm", "step", "turn"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"], help="to compare with vLLM")
    parser.add_argument("--vllm", nargs="+", choices=VLLM_SETTINGS, default=["compiled"], help="its settings")
    parser.add_argument("--baseline", default="0c249ec", help="the commit to compare a step with")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    rows = tr.read_prompts(options.prompts, tokenizer=tokenizer)
    prompts = [list(row["prompt_ids"]) for row in rows[: TAILS + 8 * ROUNDS]]
    if options.child:
        return step(prompts)

    ratios = []  # what, its ratio, its target
    for dtype in options.dtypes if {"drafts", "vllm"} & set(options.only) else []:
        with contextlib.ExitStack() as stack:
            engines = {"Local": Local(MODEL, device="cpu", dtype=dtype)}
            if "drafts" in options.only and dtype == "float32":
                engines["Local, no drafts"] = Local(MODEL, device="cpu", drafts=0)
            for name in options.vllm if "vllm" in options.only else []:
                engines[f"vLLM, {name}"] = stack.enter_context(vllm(dtype, VLLM_SETTINGS[name]))
            print(dtype)
            found = asyncio.run(speeds(engines, prompts))
        ours, plain = found.pop("Local"), found.pop("Local, no drafts", None)
        for index, (load, least) in enumerate([("full batch", 0.97), ("tail", 1.2)]):
            if plain:
                ratios.append((f"with drafts, {load}", ours[index] / plain[index], least))
            if best := max((speed[index] for speed in found.values()), default=0):
                ratios.append((f"against vLLM's best in {dtype}, {load}", ours[index] / best, 1.2))
    if "step" in options.only:
        ratios.append((f"against {options.baseline}, a whole step", step_ratio(options), 1.25))
    results = [(f"{target}x {what}", ratio >= target) for what, ratio, target in ratios]
    if "turn" in options.only:
        extra = asyncio.run(second_turn(prompts[0], prompts[1][-30:]))
        results.append(("a second turn within a page of its new tokens", extra <= 16))
    for what, ratio, target in ratios:
        print(f"{what:<48} {ratio:.2f}x (target {target})")
    exit_with(results)


if __name__ == "__main__":
    main()
