"""Whether a folder, a snapshot or an adapter fits a model, by names and shapes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tailrace._checks import some
from tailrace._dynamic import JsonObject
from tailrace.errors import InputError
from tailrace.weights.layout import TensorSpec, folder_config, folder_specs, lora_layers
from tailrace.weights.snapshot import Weights

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Specs = Mapping[str, TensorSpec]

# Old checkpoints hold these buffers, which loaders skip.
_SKIPPED = ("rotary_emb.inv_freq", ".attn.bias", ".attention.bias", ".masked_bias")


@dataclass(frozen=True, kw_only=True)
class Outline:
    """The names and shapes of a model's tensors."""

    shapes: Mapping[str, tuple[int, ...]]  # as its checkpoints have them
    floats: frozenset[str]  # which of those are floating point
    tied: Sequence[Sequence[str]] = ()  # names for one tensor
    renamed: Mapping[str, str]  # the checkpoint's name for each parameter or buffer that it holds as it is
    layers: Mapping[str, tuple[int, int]]  # the inputs and outputs of each layer that an adapter may change
    model_type: str | None = None
    prefix: str = ""  # which the checkpoints of some base models leave out

    @classmethod
    def of(cls, network: "PreTrainedModel") -> "Outline":
        """Of a transformers model, which may be on the meta device."""
        from torch import Tensor, nn

        from tailrace.weights.models import checkpoint_layout

        state = {
            name: one for name, one in network.state_dict(keep_vars=True).items() if isinstance(one, Tensor)
        }
        renamed, saved = checkpoint_layout(network, state)
        names = defaultdict(list)
        for name, saved_name in renamed.items():
            names[id(state[name])].append(saved_name)
        layers = {}
        for name, layer in network.named_modules():
            if isinstance(layer, nn.Linear):
                layers[name] = layer.in_features, layer.out_features
            elif isinstance(layer, nn.Embedding) or type(layer).__name__ == "Conv1D":
                layers[name] = layer.weight.shape[0], layer.weight.shape[1]
        return cls(
            shapes={name: tuple(tensor.shape) for name, tensor in saved.items()},
            floats=frozenset(name for name, tensor in saved.items() if tensor.is_floating_point()),
            tied=[group for group in names.values() if len(group) > 1],
            renamed=renamed,
            layers=layers,
            model_type=network.config.get_text_config().model_type,
            prefix=f"{network.base_model_prefix}.",
        )

    @classmethod
    def read(cls, model: str) -> "Outline":
        """Of a hub name or a folder, from its config alone. `InputError` if there is none. It blocks for seconds."""
        import torch
        import transformers

        try:
            config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
            if getattr(config, "quantization_config", None):
                raise InputError("it is quantized")
            named = [getattr(transformers, name, None) for name in config.architectures or ()]
            with torch.device("meta"):
                build = next(filter(None, named), None) or transformers.AutoModelForCausalLM.from_config
                return cls.of(build(config))
        except Exception as error:  # the hub and transformers each have their own
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"cannot tell the tensors of the model {model!r}: {cause}") from error

    def check(self, source: Path | Weights) -> None:
        """Raise `InputError` unless it is all of this model, or an adapter for it. One of tied weights is enough."""
        if isinstance(source, Path):
            self._check_model(repr(str(source)), folder_specs(source), folder_config(source))
        elif source.adapter:
            self._check_adapter(repr(source), source.specs)
        else:
            self._check_model(repr(source), source.specs, source.config)
            self._check_ties(source)

    def _check_model(self, what: str, specs: Specs, config: JsonObject | None) -> None:
        config = (config or {}).get("text_config") or config or {}
        if self.model_type and config.get("model_type", self.model_type) != self.model_type:
            raise InputError(
                f"{what} holds another model: a {config['model_type']!r}, not a {self.model_type!r}"
            )
        specs = {self.prefix * (self.prefix + name in self.shapes) + name: one for name, one in specs.items()}
        for name, spec in specs.items():
            if (ours := self.shapes.get(name, spec.shape)) != spec.shape:
                raise InputError(
                    f"{what} holds another model: {name!r} is {spec.shape} there and {ours} here"
                )
            if name in self.floats and "float" not in spec.dtype:  # a loader would simply cast it
                raise InputError(f"{what} is quantized, unlike the model: {name!r} is {spec.dtype} there")
        covered = {name for group in self.tied if not specs.keys().isdisjoint(group) for name in group}
        unknown = [name for name in specs if name not in self.shapes and not name.endswith(_SKIPPED)]
        if missing := [name for name in self.shapes if name not in specs and name not in covered]:
            instead = f"; it has {some(unknown)}, which the model has not" if unknown else ""
            raise InputError(
                f"{what} lacks {len(missing)} of the model's {len(self.shapes)} tensors: {some(missing)}{instead}"
            )
        # A value head beside the model does no harm. More layers or biases inside it make another model.
        parts = {name.partition(".")[0] for name in self.shapes}
        if inside := [name for name in unknown if name.partition(".")[0] in parts]:
            raise InputError(f"{what} holds another model, which has {some(inside)}")

    def _check_ties(self, weights: Weights) -> None:
        for group in self.tied:
            if len(names := [name for name in group if name in weights.specs]) > 1:
                first, *others = (one for part in weights.buckets() for name, one in part if name in names)
                if not all(first.equal(other) for other in others):
                    raise InputError(
                        f"{weights} holds another model: {some(names)} differ there and are tied here"
                    )

    def _check_adapter(self, what: str, specs: Specs) -> None:
        for layer, (first, second) in lora_layers(specs).items():
            if layer not in self.layers:
                raise InputError(f"{what} is for another model, which has a layer {layer!r}")
            if (sizes := (specs[first].shape[1], specs[second].shape[0])) != self.layers[layer]:
                raise InputError(
                    f"{what} is for another model: the inputs and outputs of {layer!r} are {sizes} there "
                    f"and {self.layers[layer]} here"
                )
