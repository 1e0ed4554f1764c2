"""Useful tokens per second: two local engines against static `transformers.generate` batches.

Both sides get the same prompts, model, dtype, sampling and cores. Useful tokens are those of the responses,
up to and including the end token. Loading and one warm-up are not timed. The static side runs at each of
several batch sizes and is judged by its best.

    python benchmarks/generation.py
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import tailrace as tr
from tailrace.engines.local.linear import pack_linear_layers

PROMPTS = Path(__file__).parents[1] / "examples" / "prompts.jsonl"


def report(name, lengths, seconds):
    median, p90, longest = np.percentile(lengths, [50, 90, 100])
    speed = sum(lengths) / seconds
    print(
        f"{name:<24} {sum(lengths):>6} tokens {seconds:>6.1f} s {speed:>6.1f} tokens/s"
        f"   lengths: median {median:.0f}, p90 {p90:.0f}, longest {longest:.0f}",
        flush=True,
    )
    return speed


def local(options, prompts):
    engines = [tr.engines.Local(options.model, dtype="float32", device="cpu") for _ in range(options.engines)]
    sampling = tr.Sampling(max_new_tokens=options.max_new_tokens, temperature=options.temperature)
    with tr.Rollout(engines, n=options.n, sampling=sampling, seed=options.seed) as rollout:
        rollout.generate([options.warm_up])
        began = time.perf_counter()
        batch = rollout.generate(prompts)
        seconds = time.perf_counter() - began
    return report(f"{options.engines} local engines", batch["response_ids"].lengths.tolist(), seconds)


def static(options, prompts, model, tokenizer, size):
    def generate(rows, budget):
        inputs = tokenizer.pad({"input_ids": rows}, padding_side="left", return_tensors="pt")
        output = model.generate(
            **inputs, max_new_tokens=budget, do_sample=True, temperature=options.temperature, top_k=0, top_p=1
        )
        responses = output[:, inputs["input_ids"].shape[1] :].tolist()
        end = tokenizer.eos_token_id
        return [row.index(end) + 1 if end in row else len(row) for row in responses]

    rows = [prompt for prompt in prompts for _ in range(options.n)]
    generate([options.warm_up], 2)
    torch.manual_seed(options.seed)
    lengths, began = [], time.perf_counter()
    for first in range(0, len(rows), size):
        lengths += generate(rows[first : first + size], options.max_new_tokens)
    return report(f"static batches of {size}", lengths, time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--engines", type=int, default=2)
    parser.add_argument("-n", type=int, default=4)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[16, 32, 64])
    parser.add_argument(
        "--same-kernels",
        action="store_true",
        help="lend the static side the engine's packed linear layers, to show what batching alone gains",
    )
    options = parser.parse_args()

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)

    def encode(text):
        chat = [{"role": "user", "content": text}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)

    prompts = [encode(json.loads(line)["prompt"]) for line in PROMPTS.read_text().splitlines()]
    options.warm_up = encode("Say hello.")
    print(f"{len(prompts)} prompts x {options.n} samples, float32, {torch.get_num_threads()} cores")

    ours = local(options, prompts)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    if options.same_kernels:
        pack_linear_layers(model)
    best = max(static(options, prompts, model, tokenizer, size) for size in options.batch_sizes)
    print(f"local / best static: {ours / best:.2f}x")


if __name__ == "__main__":
    main()
