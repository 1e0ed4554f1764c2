"""Linear layers whose weights are laid out once for the CPU's matrix kernels.

A plain layer rearranges its weights on every call, which with the few rows of a decode step takes longer than
the product itself. What remains is bound by memory, so weights are stored in as few bytes as hold them.
"""

# ruff: noqa: SLF001 (torch offers oneDNN's packed layers only under private names)

from collections.abc import Callable

import torch
from torch import Tensor, nn

_TYPICAL_ROWS = 16


class _Packed(nn.Module):
    def __init__(self, product: Callable[..., Tensor], *arguments: object) -> None:
        super().__init__()
        self._product, self._arguments = product, arguments

    def forward(self, rows: Tensor) -> Tensor:
        return self._product(rows, *self._arguments)


def packed(*layers: nn.Linear) -> nn.Module:
    """One layer whose output is those of `layers`, side by side. It shares no memory with them."""
    weight = _stacked([layer.weight.detach() for layer in layers])
    bias = None if layers[0].bias is None else torch.cat([layer.bias.detach() for layer in layers])
    if torch.backends.cpu.get_cpu_capability().startswith("AVX") and torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        onednn, fbgemm = torch.ops.mkldnn, torch.ops.quantized
        single = weight.dtype == torch.float32
        if single and torch.backends.quantized.engine in ("x86", "fbgemm") and _fits_in_halves(weight):
            # FBGEMM stores 16 bits a weight, and still multiplies and adds in float32.
            return _Packed(fbgemm.linear_dynamic_fp16.default, fbgemm.linear_prepack_fp16(weight, bias))
        if single or (weight.dtype == torch.bfloat16 and onednn._is_mkldnn_bf16_supported()):
            reordered = onednn._reorder_linear_weight(weight, _TYPICAL_ROWS)
            return _Packed(onednn._linear_pointwise.default, reordered, bias, "none", [], "")
    plain = nn.Linear(weight.shape[1], weight.shape[0], bias=bias is not None, device="meta")
    plain.weight = nn.Parameter(weight.clone(), requires_grad=False)
    if bias is not None:
        plain.bias = nn.Parameter(bias, requires_grad=False)
    return plain


def linear_layers(network: nn.Module) -> list[tuple[nn.Module, str, nn.Linear]]:
    """Each with its parent and its name there."""
    return [
        (parent, name, layer)
        for parent in network.modules()
        for name, layer in parent.named_children()
        if type(layer) is nn.Linear
    ]


def _stacked(weights: list[Tensor]) -> Tensor:
    """Their rows together. That takes no copy where they follow each other in memory, as in a snapshot."""
    first = weights[0]
    storage, end = first.untyped_storage().data_ptr(), first.data_ptr()
    for one in weights:
        if not one.is_contiguous() or (one.untyped_storage().data_ptr(), one.data_ptr()) != (storage, end):
            return torch.cat(weights)
        end += one.nbytes
    return first.as_strided((sum(map(len, weights)), first.shape[1]), (first.shape[1], 1))


def _fits_in_halves(weight: Tensor) -> bool:
    """Whether 16 bits lose less than float32's own rounding, as for a checkpoint that was saved in 16 bits."""
    allowed = torch.finfo(torch.float32).eps / 2
    # The first row alone rules out weights that were trained in float32, at no cost.
    return all(
        (part - part.half()).norm() <= slack * allowed * part.norm()
        for part, slack in ((weight[0], 100), (weight, 1))
    )
