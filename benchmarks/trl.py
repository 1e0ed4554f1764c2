"""Seconds for a step of TRL's GRPOTrainer: with its own generation, and with a Rollout at staleness 0 and 1.

    python benchmarks/trl.py [--steps 3] [--tokens 32]

A step is 2 prompts x 4 samples, generation and the update of the engine's weights included. The first is not timed.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

sys.path.pop(0)  # or `import trl` would find this file

import datasets
import torch
import transformers
import trl

import tailrace as tr
from tailrace.interop.trl import rollout_func

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = Path(__file__).parents[1] / "examples" / "prompts.jsonl"
CORES = torch.get_num_threads()


class Clock(transformers.TrainerCallback):
    def __init__(self, steps):
        self.steps, self.times = steps, []

    def on_step_end(self, args, state, control, **_):
        self.times.append(time.perf_counter())
        control.should_training_stop = len(self.times) > self.steps


def measure(label, func, arguments, threads):
    torch.set_num_threads(threads)
    clock, lengths, gpu = Clock(arguments.steps), [], torch.cuda.is_available()

    def reward(completion_ids, **_):
        lengths.append(sum(map(len, completion_ids)))
        return [len(set(tokens)) / arguments.tokens for tokens in completion_ids]

    prompts = [json.loads(line)["prompt"] for line in PROMPTS.read_text().splitlines()]
    with tempfile.TemporaryDirectory() as out:
        config = trl.GRPOConfig(
            out,
            max_steps=arguments.steps + 2,  # so that the last step that is timed still works ahead
            num_generations=4,
            per_device_train_batch_size=8,
            max_completion_length=arguments.tokens,
            gradient_checkpointing=False,
            use_cpu=not gpu,
            bf16=gpu,
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
        )
        dataset = datasets.Dataset.from_dict({"prompt": [[{"role": "user", "content": p}] for p in prompts]})
        trainer = trl.GRPOTrainer(MODEL, reward, config, dataset, callbacks=[clock], rollout_func=func)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    seconds = (clock.times[-1] - clock.times[0]) / arguments.steps
    print(f"| {label} | {seconds:.1f} | {sum(lengths[1:]) / arguments.steps:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=32)
    arguments = parser.parse_args()
    print("| Generation | Seconds a step | Response tokens a step |")
    measure("TRL's own", None, arguments, CORES)
    for staleness in (0, 1):
        threads = max(CORES // (1 + staleness), 1)  # side by side, each has half of the cores
        with tr.Rollout([tr.engines.Local(MODEL, threads=threads)], max_staleness=staleness) as rollout:
            measure(f"`rollout_func`, staleness {staleness}", rollout_func(rollout), arguments, threads)


if __name__ == "__main__":
    main()
