"""A forward pass for models in Llama's layout, with a third of the torch calls that transformers makes.

On a CPU, a small model's decode step spends as long in Python as in arithmetic. `Model` uses this pass only
once it has given the same logits as transformers' own.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers import PreTrainedModel

from tailrace.engines.local.attention import Step
from tailrace.engines.local.linear import packed
from tailrace.engines.local.lora import Adapter, Factors, adapted, embedded

MODEL_TYPES = frozenset({"llama", "mistral", "qwen2", "qwen3"})


class Llama:
    """Holds its own copy of a transformers network's weights. `windows` has each layer's sliding window."""

    def __init__(self, network: PreTrainedModel, windows: Sequence[int | None]) -> None:
        body = network.model
        self._copies = _Copies(network)
        self._embeddings = self._copies.tensor(body.embed_tokens.weight)
        self._rotary = body.rotary_emb
        self._layers = [
            _Layer(layer, window, self._copies) for layer, window in zip(body.layers, windows, strict=True)
        ]
        self._norm = self._copies.norm(body.norm)
        self._head = self._copies.projection(network.lm_head)
        self._embedding_factors: Factors | None = None

    def reload(self) -> None:
        """Copy the network's weights again, into the old copies: fresh memory would cost more than the copying."""
        for own, parameter in self._copies.tensors:
            own.copy_(parameter)
        for projection in self._copies.projections:
            del projection.run, projection.plain
            projection.pack()

    def adapt(self, adapter: Adapter) -> None:
        """Apply this adapter in place of any other."""
        self._embedding_factors = adapter.get("model.embed_tokens")
        for projection in self._copies.projections:
            projection.run = adapted(projection.plain, adapter, projection.widths)

    def __call__(self, step: Step) -> Tensor:
        states = self._embeddings.index_select(0, step.tokens)
        if self._embedding_factors:
            states = embedded(states, step.tokens, self._embedding_factors)
        cos, sin = (part[0, :, None] for part in self._rotary(states, step.positions[None]))
        # A rotation turns the halves (a, b) into (a cos - b sin, b cos + a sin). The minus goes in here, once.
        sin[..., : sin.shape[2] // 2].neg_()
        for index, layer in enumerate(self._layers):
            attended = layer.attend(index, step, states, cos, sin)
            if layer is self._layers[-1]:  # the other tokens have stored all that is needed of them
                states, attended = states[step.wanted], attended[step.wanted]
            states = layer.finish(states, attended) if len(states) else states
        logits: Tensor = self._head.run(self._norm(states)) if len(states) else states
        return logits


class _Projection:
    """Linear layers that read the same input, as one product."""

    def __init__(self, layers: dict[str, nn.Linear]) -> None:
        self.widths = {name: layer.out_features for name, layer in layers.items()}
        self._layers = list(layers.values())
        self.pack()

    def pack(self) -> None:
        # `forward` itself, since a module's call costs as much as a small product.
        self.run = self.plain = packed(*self._layers).forward


class _Copies:
    """Makes the copies of a network's weights, and remembers them."""

    def __init__(self, network: PreTrainedModel) -> None:
        self._names = {module: name for name, module in network.named_modules()}
        self.tensors: list[tuple[Tensor, Tensor]] = []  # each with its parameter
        self.projections: list[_Projection] = []

    def tensor(self, parameter: Tensor) -> Tensor:
        self.tensors.append((own := parameter.detach().clone(), parameter))
        return own

    def projection(self, *layers: nn.Linear) -> _Projection:
        self.projections.append(_Projection({self._names[layer]: layer for layer in layers}))
        return self.projections[-1]

    def norm(self, module: Any) -> Callable[[Tensor], Tensor]:
        weight, epsilon = self.tensor(module.weight), module.variance_epsilon
        shape = weight.shape
        return lambda states: torch.rms_norm(states, shape, weight, epsilon)


class _Layer:
    def __init__(self, layer: Any, window: int | None, copies: _Copies) -> None:
        norm, project = copies.norm, copies.projection
        attention, mlp = layer.self_attn, layer.mlp
        self._size, self._scale, self._window = attention.head_dim, attention.scaling, window
        self._heads = attention.q_proj.out_features // self._size
        self._rotated = self._heads + attention.k_proj.out_features // self._size  # query and key heads
        self._attention_norm = norm(layer.input_layernorm)
        self._mlp_norm = norm(layer.post_attention_layernorm)
        self._head_norms = (
            [norm(attention.q_norm), norm(attention.k_norm)] if hasattr(attention, "q_norm") else []
        )
        self._query_key_value = project(attention.q_proj, attention.k_proj, attention.v_proj)
        self._output = project(attention.o_proj)
        self._gate_up = project(mlp.gate_proj, mlp.up_proj)
        self._down = project(mlp.down_proj)

    def attend(self, index: int, step: Step, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        count, heads = len(states), self._heads
        projected = self._query_key_value.run(self._attention_norm(states)).view(count, -1, self._size)
        both, value = projected[:, : self._rotated], projected[:, self._rotated :]
        if self._head_norms:
            both = torch.cat([self._head_norms[0](both[:, :heads]), self._head_norms[1](both[:, heads:])], 1)
        both = (both * cos).addcmul_(both.roll(self._size // 2, 2), sin)
        attended = step.attend(index, both[:, :heads], both[:, heads:], value, self._scale, self._window)
        return attended.reshape(count, -1)

    def finish(self, states: Tensor, attended: Tensor) -> Tensor:
        states = self._output.run(attended).add_(states)
        gate, up = self._gate_up.run(self._mlp_norm(states)).chunk(2, 1)
        output: Tensor = self._down.run(silu(gate).mul_(up)).add_(states)
        return output
