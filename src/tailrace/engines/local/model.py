"""A transformers causal model whose attention reads our cache, and the checks that it can be run so."""

import contextlib
import copy
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
import transformers
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

from tailrace._child import printable
from tailrace.engines.local.attention import Pages, PlainStep, Span, Step
from tailrace.engines.local.linear import linear_layers, packed
from tailrace.engines.local.llama import MODEL_TYPES, Llama
from tailrace.engines.local.lora import Adapter, hook, read_adapter
from tailrace.errors import InputError
from tailrace.weights import Outline, Weights, weight_files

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
        self.end_tokens = _end_tokens(name, network)
        self.flops_per_token = _flops_per_token(network, config)
        self._all_logits = "logits_to_keep" not in inspect.signature(network.forward).parameters
        self._dtype, self._traits = network.dtype, _traits(network)
        self._adapter: Adapter = {}
        self._hooks: Sequence[torch.utils.hooks.RemovableHandle] = ()
        try:
            self._outline = Outline.of(network)
            self._attach(network)
            probe = self._probe(network, config)
            self._examples, self._windows = probe.examples, probe.windows
            self._check()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model that cannot be driven this way may fail anywhere
            raise InputError(
                f"the local engine does not support {name!r} ({config.model_type}): {_one_line(error)}"
            ) from error
        if device.type == "cpu":
            self._choose_cpu_path()

    @property
    def bytes_per_token(self) -> int:
        """What one token takes in the cache."""
        return sum(example.nbytes for example in self._examples)

    @torch.inference_mode()
    def new_pages(self, count: int) -> Pages:
        return Pages(count, self._examples)

    @torch.inference_mode()
    def run(self, step: Step) -> Tensor:
        """The logits of the step's wanted tokens."""
        return self._forward(step)

    def vet(self, source: str | Weights) -> None:
        """Raise `InputError` unless `load_weights` would take `source`."""
        if isinstance(source, Weights):
            return self._outline.check(source)
        try:
            self._outline.check(Path(source))
        except InputError:  # transformers knows more names for the same tensors, and has the last word
            self._read_matching(source)

    def load_weights(self, source: str | Weights) -> None:
        """Take all of a folder, a snapshot or an adapter, or nothing."""
        if isinstance(source, str):
            return self._take_network(self._read_matching(source))
        self._outline.check(source)
        if source.adapter:
            return self._adapt(read_adapter(source, self._dtype, self.device))
        saved = {name: tensor for bucket in source.buckets() for name, tensor in bucket}
        found = {
            self._state[name]: saved[saved_name]
            for name, saved_name in self._outline.renamed.items()
            if saved_name in saved
        }
        if len(found) < len(set(self._state.values())):  # transformers must join some, as a layer's experts
            return self._take_network(self._read_matching(str(source.folder), self._network.config))
        self._adapt({})
        if self.device.type != "cpu":
            for target, tensor in found.items():
                target.copy_(tensor)
            return None
        for target, tensor in found.items():
            target.data = tensor.to(target.dtype)
        return self._pack_weights()

    @property
    def addresses(self) -> list[int]:
        """Where the adapter's tensors lie. No others are replaced, so a CUDA graph is valid while these stay."""
        return [tensor.data_ptr() for factors in self._adapter.values() for tensor in factors]

    def move(self, device: torch.device) -> None:
        """Move a GPU's weights to `device`. The model runs only while they are on its own."""
        if self.device.type != "cpu":
            for tensor in [*_tensors(self._network), *itertools.chain(*self._adapter.values())]:
                tensor.data = tensor.data.to(device)

    def _read_matching(self, folder: str, config: PretrainedConfig | None = None) -> PreTrainedModel:
        weight_files(Path(folder))
        new = _read(folder, self._dtype, config)
        ours, theirs = self._traits, _traits(new)
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                raise InputError(
                    f"{folder!r} holds another model: {name} is {theirs.get(name, 'absent')} there "
                    f"and {ours.get(name, 'absent')} here"
                )
        return new

    def _take_network(self, new: PreTrainedModel) -> None:
        self._adapt({})
        if self.device.type == "cpu":
            self._attach(new)
            self._choose_cpu_path()
            return
        # In place, so that the device never holds two models and captured graphs find the new weights.
        for target, source in zip(_tensors(self._network), _tensors(new), strict=True):
            target.copy_(source)

    def _adapt(self, adapter: Adapter) -> None:
        if isinstance(self._forward, Llama):
            self._forward.adapt(adapter)
        elif _sizes(adapter) == _sizes(self._adapter):  # in place, for captured graphs
            for name, (down, up) in self._adapter.items():
                down.copy_(adapter[name].down)
                up.copy_(adapter[name].up)
        else:
            for handle in self._hooks:
                handle.remove()
            self._adapter, self._hooks = adapter, hook(self._network, adapter)

    def _attach(self, network: PreTrainedModel) -> None:
        network.to(self.device).set_attn_implementation(_ATTENTION)
        self._forward: Callable[[Step], Tensor] = self._run_network
        self._network, self._linear_layers = network, linear_layers(network)
        state = network.state_dict(keep_vars=True)
        self._state: dict[str, Tensor] = {name: one for name, one in state.items() if isinstance(one, Tensor)}

    def _run_network(self, step: Step) -> Tensor:
        output = self._network(
            input_ids=step.tokens[None],
            position_ids=step.positions[None],
            use_cache=False,
            logits_to_keep=step.wanted,
            tailrace_step=(step, itertools.count()),
        )
        logits: Tensor = output.logits[0]
        return logits[step.wanted] if self._all_logits else logits

    def _choose_cpu_path(self) -> None:
        """Choose the faster pass on a CPU, if it gives the same logits."""
        # float64 is for checking, and keeps transformers' own rounding.
        if self._network.config.model_type in MODEL_TYPES and self._dtype != torch.float64:
            plain, expected = self._forward, self._trial_logits([3, 1, 4], [1, 5])
            self._forward = Llama(self._network, self._windows)
            if _same(self._trial_logits([3, 1, 4], [1, 5]), expected):
                return self._detach_from_file(keep=[])
            self._forward = plain
        self._pack_weights()

    def _pack_weights(self) -> None:
        if isinstance(self._forward, Llama):
            self._forward.reload()
            return self._detach_from_file(keep=[])
        for parent, name, layer in self._linear_layers:
            setattr(parent, name, packed(layer))
        self._detach_from_file(keep=_tensors(self._network))

    def _detach_from_file(self, keep: list[Tensor]) -> None:
        """The network maps a file that a trainer overwrites or frees. Copy what is still read, and empty the rest."""
        kept = {*keep, *self._network.buffers()}
        for tensor in set(self._state.values()):
            tensor.data = tensor.data.clone() if tensor in kept else tensor.new_empty(0)

    def _probe(self, network: PreTrainedModel, config: PretrainedConfig) -> "_Probe":
        """Learn what each layer asks of its attention."""
        kinds = set(getattr(config, "layer_types", None) or ())
        if others := kinds - {"full_attention", "sliding_attention"}:
            raise InputError(f"it has layers of type {', '.join(sorted(others))}")
        if getattr(network, "_is_stateful", False):
            raise InputError("it has recurrent layers")
        if getattr(config, "alibi", False):
            raise InputError("it has an ALiBi bias")
        probe = _Probe(self.device)
        if config._attn_implementation == _ATTENTION:  # noqa: SLF001 (transformers has no other way to ask)
            self.run(probe)
        if not probe.examples:
            raise InputError("its attention cannot be replaced")
        window = getattr(config, "sliding_window", None) or 0
        slides = window and ("sliding_attention" in kinds or not kinds)
        if slides and window < (self.context or torch.inf) and not any(probe.windows):
            raise InputError("its layers do not say which of them have a sliding window")
        return probe

    def _check(self) -> None:
        """Refuse a model whose tokens meet anywhere but in attention, or that ignores their positions.

        A sequence must come out the same whatever is packed before it. Both passes have the same shapes, so
        that rounding is the same too, even in half precision.
        """
        first = self._trial_logits([3, 1, 4, 1, 5, 2], [9, 2, 6, 5])
        second = self._trial_logits([6, 5, 3, 5, 8, 9, 2], [7, 9, 3])
        if not _same(first, second):
            raise InputError("sequences that share a batch change each other's logits")

    @torch.inference_mode()
    def _trial_logits(self, before: list[int], after: list[int]) -> Tensor:
        """The logits of one fixed sequence, packed between two others."""
        pages = self.new_pages(4)
        pages.clear([1, 2, 3])
        spans = [
            Span([token % self.vocabulary for token in tokens], 0, [page], 1)
            for page, tokens in enumerate([before, [2, 7, 8, 1, 8], after], 1)
        ]
        return self.run(PlainStep(pages, spans))[1]


def _same(logits: Tensor, expected: Tensor) -> bool:
    tolerance = max(1e-3, 8 * torch.finfo(expected.dtype).eps) * expected.abs().max()
    return not (logits - expected).abs().max() > tolerance  # a NaN is left for the batcher to report


class _Probe:
    """Stands in for a step of one token, and notes what the layers pass."""

    def __init__(self, device: torch.device) -> None:
        self.tokens = self.positions = self.wanted = torch.zeros(1, dtype=torch.long, device=device)
        self.examples: list[Tensor] = []
        self.windows: list[int | None] = []

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        self.examples += [key[0], value[0]]
        self.windows.append(window)
        return query.new_zeros(1, query.shape[1], value.shape[2])


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tailrace_step: tuple[Step, Iterator[int]] | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: object,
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
    step, layers = tailrace_step
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    scale = query.shape[2] ** -0.5 if scaling is None else scaling
    return step.attend(next(layers), query, key, value, scale, sliding_window)[None], None


def _read(name: str, dtype: str | torch.dtype, config: PretrainedConfig | None = None) -> PreTrainedModel:
    if not Path(name).is_dir() and (name.startswith(("/", ".", "~")) or name.count("/") > 1):
        raise InputError(f"there is no model folder at {name!r}")
    try:
        network, report = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            config=copy.deepcopy(config),
            dtype=dtype,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except Exception as error:  # the hub, safetensors and transformers each raise their own kinds
        raise InputError(f"cannot load the model {name!r}: {_one_line(error)}") from error
    # transformers makes up random values for weights that are missing or of another shape.
    if absent := sorted([*report["missing_keys"], *(key[0] for key in report["mismatched_keys"])]):
        raise InputError(
            f"{name!r} lacks {len(absent)} of the weights that its config needs, such as {absent[0]}"
        )
    return network.eval().requires_grad_(False)


def _tensors(network: torch.nn.Module) -> list[Tensor]:
    return [*network.parameters(), *network.buffers()]


def _end_tokens(name: str, network: PreTrainedModel) -> frozenset[int]:
    """The end tokens of both the config and the tokenizer, which differ in many models tuned for chat."""
    ends = network.generation_config.eos_token_id
    tokens = {ends} if isinstance(ends, int) else set(ends or ())
    # Without these files, transformers would make up an empty tokenizer whose end token means nothing.
    if not Path(name).is_dir() or any(Path(name).glob("tokenizer*")):
        with contextlib.suppress(Exception):  # a tokenizer may need a package or code that the model does not
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            tokens |= {tokenizer.eos_token_id} - {None}
    return frozenset(tokens)


def _sizes(adapter: Adapter) -> dict[str, torch.Size]:
    return {name: factors.down.shape for name, factors in adapter.items()}


def _traits(network: PreTrainedModel) -> dict[str, object]:
    """What new weights must have in common with the old."""
    config = network.config.get_text_config()
    named = itertools.chain(network.named_parameters(), network.named_buffers())
    shapes = {name: tuple(tensor.shape) for name, tensor in named}
    return {"the model type": config.model_type, "the context": _context(config), **shapes}


def _context(config: PretrainedConfig) -> int | None:
    limit: int | None = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    original = rope.get("original_max_position_embeddings") or limit
    if rope.get("rope_type") == "longrope":
        return original  # past it, the longest sequence would change the frequencies of all
    if rope.get("rope_type") == "yarn" and limit and original:
        return max(limit, int(original * (rope.get("factor") or 1)))
    return limit


def _flops_per_token(network: PreTrainedModel, config: PretrainedConfig) -> float:
    """Two for each weight that a token is multiplied by. Attention over the cache is left out."""
    total = float(network.get_output_embeddings().weight.numel())
    chosen = getattr(config, "num_experts_per_tok", None)
    for module in network.base_model.modules():
        if not isinstance(module, torch.nn.Embedding):
            for weight in module.parameters(recurse=False):
                total += chosen * weight[0].numel() if chosen and weight.ndim == 3 else weight.numel()
    return 2 * total


def _one_line(error: Exception) -> str:
    return printable(str(error).strip().partition("\n")[0] or type(error).__name__)
