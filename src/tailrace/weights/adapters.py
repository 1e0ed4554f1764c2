"""A PEFT model's LoRA adapter, in the plainest form, which every engine reads alike.

A layer computes `base(x) + lora_alpha / r * B(A(x))`, with one `r` and one `lora_alpha` for all layers. Where
a layer has its own scale or a lower rank, as under rsLoRA or `rank_pattern`, B is rescaled and both are padded.
With r = lora_alpha = 8, a layer of rank 2 and scale 4 gets six rows of zeros in A, six columns in B, and 4 B.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from tailrace._dynamic import JsonObject
from tailrace.errors import InputError
from tailrace.weights.gather import whole
from tailrace.weights.layout import ADAPTER_PREFIX, LORA_HALVES, plain_name

# Options under which the model is more than its first weights plus B(A(x)).
_BEYOND_LORA = (
    "alora_invocation_tokens",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
    "use_dora",
)
_CHANGE_THE_BASE = ("corda", "loftq", "lora_ga", "olora", "pissa")


def adapter_of(
    model: Any, tensors: Mapping[str, Tensor]
) -> tuple[JsonObject, dict[str, Tensor], Iterator[tuple[str, Tensor]]]:
    """Its adapter_config.json, those of `tensors` that belong to the adapter, and the pairs to write."""
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise _refusal(f"{len(active)} active adapters")
    config = model.peft_config[name := active[0]]
    if config.peft_type != "LORA":
        raise _refusal(f"an adapter of type {config.peft_type.value}")
    if options := [option for option in _BEYOND_LORA if getattr(config, option, None)]:
        raise _refusal(options[0])
    if str(config.init_lora_weights).startswith(_CHANGE_THE_BASE):
        raise _refusal(f"init_lora_weights={config.init_lora_weights!r}, which changes the base model")
    for key, tensor in tensors.items():
        if tensor.requires_grad and ".lora_" not in key:
            raise _refusal(f"a trainable {key!r}")
    layers = {
        plain_name(path): layer
        for path, layer in model.named_modules()
        if "lora_A" in dict(layer.named_children()) and name in layer.scaling
    }
    rank = max(layer.r[name] for layer in layers.values())
    own: dict[str, Tensor] = {}
    changes = {}  # for each of `own`: whether it is a B, the rank that it lacks, and the factor for a B
    for path, layer in layers.items():
        if name in getattr(layer, "lora_variant", ()):
            raise _refusal(f"a variant of LoRA, {type(layer.lora_variant[name]).__name__}")
        for is_b, suffix in enumerate(LORA_HALVES[name in layer.lora_embedding_A]):
            kind, dot, rest = suffix.partition(".")  # the adapter's name goes after `lora_A`
            saved = f"{ADAPTER_PREFIX}{path.removeprefix(ADAPTER_PREFIX)}.{suffix}"
            own[saved] = tensors[f"{path}.{kind}.{name}{dot}{rest}"]
            changes[saved] = is_b, rank - layer.r[name], layer.scaling[name] * rank / config.lora_alpha

    def pairs() -> Iterator[tuple[str, Tensor]]:
        for saved, (is_b, missing, scale) in changes.items():
            tensor = whole(own[saved])
            if is_b and scale != 1:
                tensor = tensor * scale
            yield saved, pad(tensor, (0, missing) if is_b else (0, 0, 0, missing)) if missing else tensor

    plain = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": config.base_model_name_or_path,
        "r": rank,
        "lora_alpha": config.lora_alpha,
        "target_modules": sorted({path.rpartition(".")[2] for path in layers}),
        "fan_in_fan_out": config.fan_in_fan_out,
        "bias": "none",
    }
    return plain, own, pairs()


def _refusal(what: str) -> InputError:
    return InputError(
        f"only a plain LoRA adapter can travel alone, and this model has {what}: "
        "send the whole model, as `copy.deepcopy(model).merge_and_unload()`"
    )
