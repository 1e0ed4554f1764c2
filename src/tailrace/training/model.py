"""`model_logprobs`: a micro-batch through a model, with the gradient of its rows run one by one."""

import math

import numpy as np
import torch
from torch import Tensor

from tailrace._checks import real_number
from tailrace.batch import Batch, Ragged
from tailrace.batch.batch import need_batch
from tailrace.batch.indices import Ints, spread
from tailrace.errors import InputError
from tailrace.training.attention import TreeAttention, replace_in_backward
from tailrace.training.head import Operation, Readout, applied
from tailrace.training.network import Network
from tailrace.training.packing import predicting
from tailrace.training.probe import Traits, traits_of
from tailrace.training.tokens import need_known_tokens
from tailrace.training.tree import Tree


def model_logprobs(
    model: torch.nn.Module, batch: Batch, *, temperature: float = 1.0, entropy: bool = False
) -> Batch:
    """The logprob of each token of `response_ids` after `prompt_ids`, with its gradient.

    Rows with the same prompt share its computation, and only a chunk of the logits exists at a time. A model
    that cannot be packed runs row by row. Under DDP or FSDP2, call it where you would call the model.

        logprobs = model_logprobs(model, part, temperature=0.7)["logprobs"]

    Args:
        model: A transformers causal language model, bare or under DDP, FSDP2 or PEFT.
        temperature: The rollout's. 0 leaves the logits unscaled, as a greedy engine does.
        entropy: Also give the entropy of the distribution that each token was drawn from.

    Returns:
        A Batch with the same ids and the column `logprobs`, and `entropy` if asked for. They are on the model's
        device, in float32 or better.
    """
    readout = Readout(real_number("temperature", temperature, 0) or 1.0, bool(entropy))
    prompts, responses = _columns(need_batch("batch", batch))
    network = Network(model)
    vocabulary = getattr(network.embedding, "num_embeddings", network.config.vocab_size)
    need_known_tokens(torch.cat([prompts.values, responses.values]), vocabulary)
    traits = traits_of(network)

    rows = np.flatnonzero(responses.lengths)
    fits = (prompts.lengths + responses.lengths)[rows] <= traits.longest_packed
    # One pass takes all rows that can be packed, and each other row has its own.
    passes = [rows[fits]] * bool(fits.any()) + [row[None] for row in rows[~fits]]
    count = max(len(passes), 1)  # even without a response, since other ranks wait for this one's gradients
    if traits.shard_groups and traits.longest_packed < math.inf:
        count = network.highest(count, traits.shard_groups)
    passes += [rows[:0]] * (count - len(passes))
    ran = np.concatenate(passes)
    order = spread(responses.offsets[ran], responses.lengths[ran]).argsort()  # back to the order of the rows

    def work() -> Tensor:
        picked = torch.cat([_run(network, traits, readout, prompts[own], responses[own]) for own in passes])
        return picked[torch.from_numpy(order)]

    picked = network.call(work)
    if traits.longest_packed:
        replace_in_backward(picked, network.config)
    names = ["logprobs", "entropy"][: picked.shape[1]]
    columns = {name: responses.with_values(picked[:, number]) for number, name in enumerate(names)}
    return Batch(columns, ids=batch.ids)


def _columns(batch: Batch) -> tuple[Ragged, Ragged]:
    """The prompts and the responses, as int64 on the host."""
    if not len(batch):
        return Ragged.from_list([]), Ragged.from_list([])
    for name in ("prompt_ids", "response_ids"):
        if name not in batch:
            raise InputError(f"model_logprobs needs the column {name!r}, but the batch has {batch.columns}")
    predicting(batch["prompt_ids"], batch["response_ids"])  # for its checks
    return batch["prompt_ids"].to("cpu").to(torch.int64), batch["response_ids"].to("cpu").to(torch.int64)


def _run(network: Network, traits: Traits, readout: Readout, prompts: Ragged, responses: Ragged) -> Tensor:
    """One pass, over packed rows, over one row that runs alone, or only to keep step with other ranks."""
    attention, targets = None, responses.values
    if len(prompts) and (prompts.lengths + responses.lengths).max() <= traits.longest_packed:
        attention = TreeAttention(Tree.of(_rows(prompts), _rows(responses)))
        tokens, places = attention.tree.tokens, attention.tree.predicting
    else:
        tokens = prompts.join(responses).values.numpy() if len(prompts) else np.zeros(2, np.int64)
        places = np.arange(-len(targets) - 1, -1)  # from the end, since PEFT may put virtual tokens first

    def pick(states: Tensor, head: Operation) -> Tensor:
        def to_logits(chunk: Tensor) -> Tensor:
            return applied(traits.after_head or [], head(chunk))

        # Only the packed pass keeps a chunk of logits: one for each row that runs alone would add up.
        states, packed = states[torch.from_numpy(places)], attention is not None
        return readout.in_chunks(states, targets, to_logits, traits.vocabulary, keep_last=packed)

    if traits.after_head is None:
        return pick(network.logits(tokens)[0], lambda logits: logits)
    return network.from_head(tokens, attention, pick, traits.head_width)


def _rows(tokens: Ragged) -> list[Ints]:
    return np.split(tokens.values.numpy(), tokens.offsets[1:-1])
