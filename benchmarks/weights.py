"""From the trainer's model to engines that serve again: a snapshot and an adapter, against a folder.

    python benchmarks/weights.py [--vllm PYTHON] [--sglang PYTHON]

Each way is timed from the model in memory until every engine has given a token, in turns. The weights are
float32 and differ in every round, as after a training step. `copy` copies them once into fresh memory, and
`overwrite` into memory in use. Exits 1 if `Local` misses a target.
"""

import argparse
import copy
import os
import shlex
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import peft
import torch
import transformers
from targets import exit_with

import tailrace as tr

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import cpu_servers
import loopback

RANK = 16
LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def measure(engines, model, adapted, args):
    """The median seconds of each way, and of the part of them in which the engines were paused."""
    seconds, idle = defaultdict(list), defaultdict(list)
    sampling = tr.Sampling(max_new_tokens=1)
    with (
        tr.Rollout(engines, sampling=sampling, policy="tiled") as rollout,
        tempfile.TemporaryDirectory() as root,
    ):
        folder = Path(root, "weights")
        # A stream's metrics cover the updates between its batches.
        stream = rollout.stream([[5, 6]], groups=len(engines), epochs=None)
        next(stream)

        def by_folder():
            model.save_pretrained(folder)
            rollout.update_weights(folder)

        ways = {"folder": by_folder, "snapshot": lambda: rollout.update_weights(model)}
        if adapted:
            ways["adapter"] = lambda: rollout.update_weights(adapted)
        for _ in range(args.rounds + 1):
            for parameter in model.parameters():
                parameter.data.mul_(1.0001)
            for name, update in ways.items():
                began = time.perf_counter()
                update()
                batch = next(stream)
                seconds[name].append(time.perf_counter() - began)
                idle[name].append(rollout.metrics["weights/idle_seconds"])
                assert len(set(batch["engine"].tolist())) == len(engines)
                shutil.rmtree(folder, ignore_errors=True)
            began = time.perf_counter()
            copies = [parameter.data.clone() for parameter in model.parameters()]
            seconds["copy"].append(time.perf_counter() - began)
            began = time.perf_counter()
            for target, parameter in zip(copies, model.parameters(), strict=True):
                target.copy_(parameter.data)
            seconds["overwrite"].append(time.perf_counter() - began)
            del copies, target
    # What fresh pages cost varies, and the quickest copy is the strictest to compare with.
    seconds["copy"] = [min(seconds["copy"])] * 2
    return ({name: statistics.median(values[1:]) for name, values in one.items()} for one in (seconds, idle))


def show(title, seconds, idle):
    print(f"\n{title}\n{'':10}{'seconds':>9}{'paused':>9}{'folder / this':>15}{'this / copy':>13}")
    for name, value in seconds.items():
        paused = f"{idle[name]:.3f}" if name in idle else ""
        print(
            f"{name:10}{value:9.3f}{paused:>9}{seconds['folder'] / value:15.1f}{value / seconds['copy']:13.1f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    for name in "vllm", "sglang":
        parser.add_argument(
            f"--{name}", metavar="PYTHON", help="also launch one such server, with this Python"
        )
        parser.add_argument(
            f"--{name}-args", default="", help="its flags; with --enable-lora, adapters are timed"
        )
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
    config = peft.LoraConfig(r=RANK, target_modules=LAYERS, init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(model), config)
    print(tr.Weights.of(model), tr.Weights.of(adapted))

    seconds, idle = measure([tr.engines.Local(args.model) for _ in range(2)], model, adapted, args)
    show("Two Local engines", seconds, idle)
    targets = {
        "a snapshot is 2 times faster than a folder": 2 * seconds["snapshot"] <= seconds["folder"],
        "a snapshot is within 4 times one copy": seconds["snapshot"] <= 4 * seconds["copy"],
        "an adapter is 10 times faster than a folder": 10 * seconds["adapter"] <= seconds["folder"],
    }
    for kind, python, flags in (
        (tr.engines.VLLM, args.vllm, args.vllm_args),
        (tr.engines.SGLang, args.sglang, args.sglang_args),
    ):
        if python:
            on_cpu = not torch.cuda.is_available()
            needed, variables = cpu_servers.settings(kind.__name__.lower(), python) if on_cpu else ([], {})
            with loopback.environment(), mock.patch.dict(os.environ, variables):
                server = kind.launch(args.model, python=python, args=[*needed, *shlex.split(flags)])
                lora = adapted if "--enable-lora" in flags else None
                show(f"One {kind.__name__} server", *measure([server], model, lora, args))
    exit_with(targets.items())


if __name__ == "__main__":
    main()
