"""What a training step needs from a packed batch: advantages, loss weights, logprobs and the loss.

The gradient is that of the rows run one by one, however the batch is split among ranks, micro-batches and parts.
A masked token counts for nothing, even if it holds NaN. A model is left as it was found.

Read in this order:
    tokens.py      columns that have a value for each response token
    advantages.py  `group_advantages` and `gae`
    loss.py        `loss_weights` and `policy_loss`
    episodes.py    `prepare`, which adds advantages and weights to a batch
    packing.py     `packed_inputs` and `response_logprobs`, for those who call the model themselves
    model.py       `model_logprobs`, which calls it for them, with the help of the rest:
    tree.py        rows as one run of tokens, with each prompt once
    attention.py   attention over that tree
    head.py        logprobs from hidden states, a chunk of logits at a time
    network.py     a forward pass through DDP, FSDP2 and PEFT
    probe.py       a trial on a few tokens, which shows how a model may be run
"""

from tailrace.training.advantages import gae, group_advantages
from tailrace.training.episodes import divide_gradients, prepare
from tailrace.training.loss import loss_weights, policy_loss
from tailrace.training.model import model_logprobs
from tailrace.training.packing import packed_inputs, response_logprobs
from tailrace.training.tokens import per_token

__all__ = [
    "divide_gradients",
    "gae",
    "group_advantages",
    "loss_weights",
    "model_logprobs",
    "packed_inputs",
    "per_token",
    "policy_loss",
    "prepare",
    "response_logprobs",
]
