"""A training step's forward and backward passes: `model_logprobs` against three other ways, on the same rows.

The model has random weights in the shape of a real one. It has fewer layers, and its vocabulary is cut in the
same proportion, so that the head keeps its share of the work. Times are one thread's CPU time.
Every way computes only the logits that it needs, and all must give the same gradient.
"""

import argparse
import statistics
import sys
import time
import weakref
from pathlib import Path

import numpy as np
import torch
from targets import exit_with
from torch.utils._python_dispatch import TorchDispatchMode

import tailrace as tr
from tailrace.collectives import micro_batches
from tailrace.training import model_logprobs, packed_inputs, response_logprobs

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import shapes

TOKENS = ["prompt_ids", "response_ids"]
SIBLINGS = 8


def picked(logits, tokens):
    return logits.float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def one_by_one(model, batch, max_tokens):
    for prompt, response in zip(batch["prompt_ids"], batch["response_ids"], strict=True):
        tokens = torch.cat([prompt, response[:-1]])[None]
        yield picked(model(tokens, use_cache=False, logits_to_keep=len(response)).logits[0], response)


def padded(model, batch, max_tokens):
    """Sorted by length and padded on the right, which needs no mask."""
    lengths = batch["prompt_ids"].lengths + batch["response_ids"].lengths
    order = np.argsort(-lengths).tolist()
    while order:
        count = max_tokens // lengths[order[0]]
        part, order = batch.take(order[:count]), order[count:]
        tokens, real = part["prompt_ids"].join(part["response_ids"]).to_padded()
        starts = torch.tensor(part["prompt_ids"].lengths, device=tokens.device)
        wanted = real & (torch.arange(real.shape[1], device=real.device) >= starts[:, None])
        places = wanted.any(0).nonzero()[:, 0]
        logits = model(tokens[:, :-1], use_cache=False, logits_to_keep=places - 1).logits
        yield picked(logits, tokens[:, places])[wanted[:, places]]


def square_mask(model, batch, max_tokens):
    for part in micro_batches(batch, by=TOKENS, max_tokens=max_tokens):
        prompts, responses = part["prompt_ids"], part["response_ids"]
        yield response_logprobs(model(**packed_inputs(prompts, responses)).logits, prompts, responses).values


def ours(model, batch, max_tokens):
    for part in micro_batches(batch, by=TOKENS, max_tokens=max_tokens, together="group"):
        yield model_logprobs(model, part)["logprobs"].values


WAYS = {"one by one": one_by_one, "padded": padded, "packed_inputs": square_mask, "model_logprobs": ours}


def rollout(model, groups, prompts, responses):
    """The prompts' lengths are spread evenly over their range, and the responses' are drawn from theirs."""
    random, vocabulary = np.random.default_rng(0), model.config.vocab_size

    def tokens(lengths):
        return tr.Ragged.from_lengths(random.integers(2, vocabulary, lengths.sum()), lengths)

    batch = tr.Batch(
        {"prompt_ids": tokens(np.linspace(*prompts, groups).astype(int)), "group": np.arange(groups)}
    )
    lengths = random.integers(*responses, groups * SIBLINGS, endpoint=True)
    return batch.repeat(SIBLINGS).with_columns(response_ids=tokens(lengths)).to(model.device)


def step(way, model, batch, max_tokens):
    """Its seconds, and the gradient of the first layer's weights."""
    model.zero_grad()
    clock = time.process_time if model.device.type == "cpu" else time.perf_counter
    began = clock()
    for logprobs in way(model, batch, max_tokens):
        logprobs.sum().backward()
    gradient = model.base_model.layers[0].self_attn.v_proj.weight.grad.float().cpu()  # waits for a GPU
    return clock() - began, gradient


def speed(model, groups, max_tokens, repeats):
    """Returns each target, and whether it is met."""
    for way in WAYS.values():
        step(way, model, rollout(model, 1, (4, 4), (2, 4))[:2], max_tokens)
    print(
        f"\nSeconds for {groups} groups of {SIBLINGS}, with responses of 50 to 150 tokens and max_tokens={max_tokens}:"
    )
    print(f"{'prompts':<11}", *(f"{name:>14}" for name in WAYS), " over the best of two  over packed_inputs")
    results = []
    for prompts, targets in [((300, 700), (1.7, 6)), ((20, 40), (1, 0))]:
        batch = rollout(model, groups, prompts, (50, 150))
        rounds = [[step(way, model, batch, max_tokens) for way in WAYS.values()] for _ in range(repeats)]
        times = [statistics.median(seconds for seconds, _ in own) for own in zip(*rounds, strict=True)]
        expected, *others = (gradient for _, gradient in rounds[0])
        error = max((gradient - expected).norm() / expected.norm() for gradient in others)
        if not error < (1e-3 if model.dtype == torch.float32 else 0.1):
            sys.exit(f"the gradients differ by {error:.1e}")
        gains = min(times[:2]) / times[3], times[2] / times[3]
        cells = [f"{seconds:>14.2f}" for seconds in times]
        print(
            f"{prompts[0]:>3} to {prompts[1]:<4}",
            *cells,
            f"{gains[0]:>20.2f}x {gains[1]:>18.2f}x",
            flush=True,
        )
        for gain, target, peer in zip(gains, targets, ["the best of two", "packed_inputs"], strict=True):
            results.append((f"{target}x {peer} with prompts of {prompts} tokens", gain >= target))
    return results


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made meanwhile held at once."""

    def __init__(self):
        super().__init__()
        self.sizes, self.most = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple) else [result]:
            if isinstance(tensor, torch.Tensor) and id(storage := tensor.untyped_storage()) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, id(storage))
        self.most = max(self.most, sum(self.sizes.values()))
        return result


def memory(vocabulary, device, dtype):
    model = shapes.model("tiny", device, dtype, vocab_size=vocabulary)
    print(f"\nPeak MB of tensors in one micro-batch, for a tiny model with a vocabulary of {vocabulary:,}:")
    print(f"{'tokens':>6} {'packed_inputs':>14} {'model_logprobs':>15}")
    for length in (64, 128, 256):
        batch, peaks = rollout(model, 1, (8, 8), (length, length)), [Peak(), Peak()]
        for way, peak in zip((square_mask, ours), peaks, strict=True):
            with peak:
                step(way, model, batch, None)
        print(f"{SIBLINGS * length:>6} {peaks[0].most / 1e6:>14.0f} {peaks[1].most / 1e6:>15.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=shapes.SHAPES, default="SmolLM2-135M")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--groups", type=int, default=2)
    parser.add_argument("--max-tokens", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(1)
    _, vocabulary, _, _, layers, _, _ = shapes.SHAPES[options.shape]
    sizes = {"num_hidden_layers": options.layers, "vocab_size": vocabulary * options.layers // layers}
    print(f"{options.shape} in float32, with {sizes}")
    model = shapes.model(options.shape, "cpu", torch.float32, **sizes)
    results = speed(model, options.groups, options.max_tokens, options.repeats)
    memory(vocabulary, "cpu", torch.float32)
    exit_with(results)


if __name__ == "__main__":
    main()
