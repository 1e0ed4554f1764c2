"""TRL's own importance correction, which its loss applies only where `use_vllm` is set."""

import logging
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trl import GRPOTrainer

log = logging.getLogger("tailrace")


class _CorrectedLoss:
    """A trainer's `compute_loss`, with `use_vllm` set. Outside the loss, that would start a vLLM of TRL's own."""

    def __init__(self, trainer: "GRPOTrainer") -> None:
        self._trainer = trainer
        self._compute = trainer.compute_loss
        self.obstacle: str | None = None  # why the correction cannot be applied

    def __call__(self, *args: object, **kwargs: object) -> object:
        self._trainer.use_vllm = self.obstacle is None
        try:
            return self._compute(*args, **kwargs)
        finally:
            self._trainer.use_vllm = False


def correct_loss(trainer: "GRPOTrainer", logprobs: str) -> None:
    """Have the loss follow the config's `vllm_importance_sampling_*`, given the kind of the engines' logprobs."""
    args, obstacle = trainer.args, None
    if not args.vllm_importance_sampling_correction:
        return
    if logprobs != "after_temperature":
        obstacle = f"the engines' logprobs are {logprobs}, which would bias it"
    elif args.loss_type == "vespo" and not args.vllm_importance_sampling_mode.startswith("token"):
        obstacle = "the loss 'vespo' needs a vllm_importance_sampling_mode by token"
    if not isinstance(trainer.compute_loss, _CorrectedLoss):
        trainer.compute_loss = _CorrectedLoss(trainer)
    if obstacle and obstacle != trainer.compute_loss.obstacle:
        log.warning("TRL's importance correction is not applied: %s", obstacle)
    trainer.compute_loss.obstacle = obstacle
