"""Linear layers whose weights are laid out once for the CPU's matrix kernels.

A plain float32 layer rearranges its weights on every call, which with the few rows of a decode step takes
longer than the product itself.
"""

import torch
from torch import Tensor, nn

_TYPICAL_ROWS = 16


class _PackedLinear(nn.Module):
    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(plain.weight.detach(), _TYPICAL_ROWS)
        self.bias = plain.bias

    def forward(self, rows: Tensor) -> Tensor:
        product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, self.weight, self.bias, "none", [], "")
        return product


def pack_linear_layers(network: nn.Module) -> None:
    """Replace the network's float32 layers, where this build of torch has the kernels."""
    if not (
        torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    ):
        return
    for parent in [module for module in network.modules() if type(module) is not nn.Linear]:
        for name, layer in list(parent.named_children()):
            if type(layer) is nn.Linear and layer.weight.dtype == torch.float32:
                setattr(parent, name, _PackedLinear(layer))
