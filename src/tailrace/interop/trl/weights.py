"""The trainer's weights, as a folder that holds the plain model under its own names."""

import copy
from pathlib import Path
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from trl import GRPOTrainer

COMPILED = "_orig_mod"  # the attribute under which `torch.compile` keeps a module


def weights_key(trainer: "GRPOTrainer") -> object:
    """Changes when the weights do. The step alone would miss a load between steps, as by `load_best_model_at_end`."""
    writes = [(id(weight), weight._version) for weight in trainer.model.parameters()]  # noqa: SLF001  (torch's count)
    return trainer.state.global_step, writes


def unmergeable(trainer: "GRPOTrainer") -> bool:
    """Whether the model has an adapter that `save` cannot merge into its weights."""
    model = trainer.model
    return hasattr(model, "peft_config") and bool(
        not hasattr(model, "merge_and_unload")
        or getattr(model, "is_quantized", False)
        or trainer.is_fsdp_enabled
        or any(hasattr(weight, "ds_id") for weight in model.parameters())  # sharded by ZeRO-3
    )


def gather(trainer: "GRPOTrainer") -> dict[str, torch.Tensor] | None:
    """All ranks call this, since each may hold a shard. A PEFT model is whole on each."""
    if hasattr(trainer.model, "peft_config"):
        return None
    weights: dict[str, torch.Tensor] | None = trainer.accelerator.get_state_dict(trainer.model_wrapped)
    return weights


def save(trainer: "GRPOTrainer", weights: dict[str, torch.Tensor] | None, folder: Path) -> None:
    model = trainer.accelerator.unwrap_model(trainer.model)
    model = getattr(model, COMPILED, model)
    if weights is None:
        # Merging and unmerging the model itself would round its weights anew at every step.
        on_host = {
            id(weight): torch.nn.Parameter(weight.detach().to("cpu", copy=True), requires_grad=False)
            for weight in model.parameters()
        }
        model = copy.deepcopy(model, on_host).merge_and_unload()
        weights = model.state_dict()
    named = {name.replace(f"{COMPILED}.", ""): weight for name, weight in weights.items()}
    model.save_pretrained(folder, state_dict=named)
