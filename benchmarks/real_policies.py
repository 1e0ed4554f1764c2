"""The policies on two real local engines, and a simulation calibrated on those engines held against each time.

    python benchmarks/real_policies.py [shuffled] [sorted]

The costs come from separate runs of fixed lengths, and the simulation gets only the lengths of each real run.
"""

import sys
import time
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

import tailrace as tr
from tailrace.engines import Costs, Local, Specs
from tailrace.engines.simulated.simulation import Draw, Simulation

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = Path(__file__).parents[1] / "examples" / "prompts.jsonl"
N, GROUPS, BUDGET = 4, 8, 128
RUNS = [("least-in-flight", 0), ("contiguous", 0), ("tail", 0), ("tail", 1), ("tail", 3)]


def rollout(**options):
    sampling = tr.Sampling(max_new_tokens=BUDGET, temperature=0.7)
    return tr.Rollout([Local(MODEL), Local(MODEL)], n=N, sampling=sampling, **options)


def calibrate(prompts):
    with rollout(policy="least-in-flight") as engines:

        def seconds(rows, n, tokens):
            engines.generate(rows, n=n, sampling=tr.Sampling(max_new_tokens=tokens, ignore_eos=True))
            return engines.metrics["seconds"]

        seconds(prompts[:1], 8, 8)
        counts = [1, 4, 8, 16, 32]  # on each engine
        steps = [
            (seconds(prompts[:1], 2 * count, 33) - seconds(prompts[:1], 2 * count, 1)) / 32
            for count in counts
        ]
        sequence, step = np.polyfit(counts, steps, 1)
        # For each token asked for: the engines read shared beginnings once, and the simulation does not know.
        asked = N * sum(len(prompt["prompt_ids"]) for prompt in prompts[:GROUPS]) / 2
        prefill = max(seconds(prompts[:GROUPS], N, 1) - step - sequence * N * GROUPS / 2, 0) / asked
    return Costs(step=step, sequence=sequence, token=0, prefill=prefill)


def compare(prompts, policy, staleness, costs):
    with rollout(policy=policy, max_staleness=staleness) as engines:
        engines.generate([[1, 2, 3]] * 2, sampling=tr.Sampling(max_new_tokens=4))
        began = time.perf_counter()
        batch = tr.Batch.concat(engines.stream(prompts, groups=GROUPS, epochs=2, shuffle=False))
        real = time.perf_counter() - began
    draws = [
        Draw(number % len(prompts), len(group["prompt_ids"][0]), group["response_ids"].lengths.tolist())
        for number, group in batch.group_by("group").items()
    ]
    pool = [Specs(max_sequences=64, costs=costs)] * 2
    simulation = Simulation(
        draws=draws, groups=GROUPS, engines=pool, max_new_tokens=BUDGET, max_staleness=staleness
    )
    *_, last = simulation.run(policy)
    return len(batch["response_ids"].values), real, last.metrics["time"]


def main():
    prompts = list(tr.read_prompts(PROMPTS, tokenizer=AutoTokenizer.from_pretrained(MODEL)))
    files = {
        "shuffled": [prompts[row] for row in np.random.default_rng(0).permutation(len(prompts))],
        "sorted": sorted(prompts, key=lambda prompt: prompt["kind"]),
    }
    print(costs := calibrate(prompts))
    print("| File | Policy | Staleness | Tokens | Seconds | Speed | Simulated seconds | Error |")
    for name in sys.argv[1:] or files:
        baseline = None
        for policy, staleness in RUNS:
            tokens, real, simulated = compare(files[name], policy, staleness, costs)
            baseline = baseline or tokens / real
            print(
                f"| {name} | `{policy}` | {staleness} | {tokens:,} | {real:.1f} | {tokens / real / baseline:.2f}x "
                f"| {simulated:.1f} | {simulated / real - 1:+.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
