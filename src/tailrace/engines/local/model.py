"""A transformers causal model whose attention reads our cache. All its other arithmetic is its own."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from tailrace.engines.local.cache import Cache, Row, Step
from tailrace.engines.local.linear import pack_linear_layers
from tailrace.errors import InputError

_ATTENTION = "tailrace"
_UNSUPPORTED = {
    "softcap": "capped attention scores",
    "s_aux": "attention sinks",
    "position_bias": "a position bias",
}


class Model:
    def __init__(self, name: str, *, dtype: str | None, device: torch.device) -> None:
        transformers.AttentionInterface.register(_ATTENTION, _attention)
        self.device = device
        network = _read(name, dtype or ("float32" if device.type == "cpu" else "auto"))
        config = network.config.get_text_config()
        self.context = _context(config)
        self.vocabulary: int = network.get_input_embeddings().weight.shape[0]
        ends = network.generation_config.eos_token_id
        self.end_tokens = frozenset([ends] if isinstance(ends, int) else ends or ())
        self.flops_per_token = _flops_per_token(network, config)
        self._dtype, self._outline = network.dtype, _outline(network)
        try:
            self._adopt(network)
            self._examples = self._probe(config)
            self._check()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model that cannot be driven this way may fail anywhere
            raise InputError(
                f"the local engine does not support {name!r} ({config.model_type}): {_one_line(error)}"
            ) from error

    def new_cache(self) -> Cache:
        return Cache(self._examples)

    @torch.inference_mode()
    def forward(self, cache: Cache, rows: Sequence[Row]) -> tuple[list[Row], Tensor]:
        """Run a step on all the cache's rows, oldest first. Return them reordered, and their next logits."""
        for row in rows:
            cache.fit(row)
        step = Step(cache, rows, self.device)
        logits = self._run(step.tokens, step.positions, len(rows), step)
        for row in rows:
            row.cached, row.donor = len(row.tokens), None
        return step.rows, logits

    def load_weights(self, folder: str) -> None:
        """Take all the weights in the folder, or none."""
        if not Path(folder).is_dir():
            raise InputError(f"there is no folder of weights at {folder!r}")
        new = _read(folder, self._dtype)
        ours, theirs = self._outline, _outline(new)
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                raise InputError(
                    f"{folder!r} holds another model: {name} is {theirs.get(name, 'absent')} there "
                    f"and {ours.get(name, 'absent')} here"
                )
        self._adopt(new)

    def _adopt(self, network: Any) -> None:
        self._network = network  # first, so that the device never holds two
        network.to(self.device).set_attn_implementation(_ATTENTION)
        if self.device.type == "cpu":
            pack_linear_layers(network)
            for tensor in itertools.chain(network.parameters(), network.buffers()):
                tensor.data = tensor.data.clone()  # it may map a file that a trainer will overwrite

    def _run(self, tokens: Tensor, positions: Tensor, count: int, step: "Step | _Probe") -> Tensor:
        output = self._network(
            input_ids=tokens,
            position_ids=positions,
            use_cache=False,
            logits_to_keep=count,
            tailrace_step=step,
        )
        logits: Tensor = output.logits[0, -count:]
        return logits

    @torch.inference_mode()
    def _probe(self, config: Any) -> list[Tensor]:
        """Learn what each layer asks of its attention."""
        kinds = set(getattr(config, "layer_types", None) or ())
        if others := kinds - {"full_attention", "sliding_attention"}:
            raise InputError(f"it has layers of type {', '.join(sorted(others))}")
        if getattr(self._network, "_is_stateful", False):
            raise InputError("it has recurrent layers")
        if getattr(config, "alibi", False):
            raise InputError("it has an ALiBi bias")
        probe, zero = _Probe(), torch.zeros(1, 1, dtype=torch.long, device=self.device)
        if config._attn_implementation == _ATTENTION:
            self._run(zero, zero, 1, probe)
        if not probe.examples:
            raise InputError("its attention cannot be replaced")
        window = getattr(config, "sliding_window", None)
        slides = (
            window and ("sliding_attention" in kinds or not kinds) and window < (self.context or torch.inf)
        )
        if slides and not probe.windowed:
            raise InputError("its layers do not say which of them have a sliding window")
        return probe.examples

    @torch.inference_mode()
    def _check(self) -> None:
        """Refuse a model whose tokens meet anywhere but in attention, or that ignores their positions.

        A sequence must come out the same whatever is packed before it. Both passes have the same shapes, so
        that rounding is the same too, even in half precision.
        """
        outputs = []
        for neighbour in ([3, 1, 4, 1, 5], [9, 2]), ([6, 5], [3, 5, 8, 9, 7]):
            rows = [
                Row([token % self.vocabulary for token in row])
                for row in (neighbour[0], [2, 7, 8], neighbour[1])
            ]
            outputs.append(self.forward(self.new_cache(), rows)[1][1])
        tolerance = max(1e-3, 8 * torch.finfo(outputs[0].dtype).eps) * outputs[0].abs().max()
        if (outputs[0] - outputs[1]).abs().max() > tolerance:
            raise InputError("sequences that share a batch change each other's logits")


class _Probe:
    """Stands in for a step of one token, and notes what the layers pass."""

    def __init__(self) -> None:
        self.examples: list[Tensor] = []
        self.windowed = False

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        self.examples += [key, value]
        self.windowed |= window is not None
        return query.new_zeros(1, 1, query.shape[1], value.shape[3])


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tailrace_step: Step | _Probe | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if tailrace_step is None:
        raise InputError("its layers do not pass arguments on to their attention")
    if attention_mask is not None or not getattr(module, "is_causal", True):
        raise InputError("its attention is not plainly causal")
    if query.shape[2] != key.shape[2]:
        raise InputError("some of its layers have more keys than queries")
    for option, meaning in _UNSUPPORTED.items():
        if options.get(option) is not None:
            raise InputError(f"it has {meaning}")
    return tailrace_step.attend(query, key, value, scaling, sliding_window), None


def _read(name: str, dtype: str | torch.dtype) -> Any:
    if not Path(name).is_dir() and (name.startswith(("/", ".", "~")) or name.count("/") > 1):
        raise InputError(f"there is no model folder at {name!r}")
    try:
        network, report = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, trust_remote_code=False, output_loading_info=True, ignore_mismatched_sizes=True
        )
    except Exception as error:  # the hub, safetensors and transformers each have their own
        raise InputError(f"cannot load the model {name!r}: {_one_line(error)}") from error
    # transformers makes up random weights for these.
    if absent := sorted(
        itertools.chain(report["missing_keys"], (key[0] for key in report["mismatched_keys"]))
    ):
        raise InputError(
            f"{name!r} lacks {len(absent)} of the weights that its config needs, such as {absent[0]}"
        )
    return network.eval().requires_grad_(False)


def _outline(network: Any) -> dict[str, object]:
    """What new weights must have in common with the old."""
    config = network.config.get_text_config()
    shapes = {name: tuple(weight.shape) for name, weight in network.named_parameters()}
    return {"the model type": config.model_type, "the context": _context(config), **shapes}


def _context(config: Any) -> int | None:
    limit: int | None = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    original = rope.get("original_max_position_embeddings") or limit
    if rope.get("rope_type") == "longrope":
        return original  # past it, the longest sequence would change the frequencies of all
    if rope.get("rope_type") == "yarn" and limit and original:
        return max(limit, int(original * (rope.get("factor") or 1)))
    return limit


def _flops_per_token(network: Any, config: Any) -> float:
    """Two for each weight that a token is multiplied by. Attention over the cache is left out."""
    total = float(network.get_output_embeddings().weight.numel())
    chosen = getattr(config, "num_experts_per_tok", None)
    for module in network.base_model.modules():
        if not isinstance(module, torch.nn.Embedding):
            for weight in module.parameters(recurse=False):
                total += chosen * weight[0].numel() if chosen and weight.ndim == 3 else weight.numel()
    return 2 * total


def _one_line(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0] or type(error).__name__
    return "".join(letter if letter.isprintable() else " " for letter in line)
