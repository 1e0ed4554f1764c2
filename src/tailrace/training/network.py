"""A causal language model inside its wrappers (DDP, FSDP2, PEFT), and one forward pass through it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tailrace._checks import instance_of
from tailrace.batch.indices import Ints
from tailrace.errors import InputError
from tailrace.training.attention import TreeAttention, replaced_attention
from tailrace.training.head import Operation

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Network:
    """`model` is what the user calls, `root` what is under DDP, and `language_model` what has the head."""

    def __init__(self, model: nn.Module) -> None:
        import transformers
        from torch.distributed.fsdp import FSDPModule

        self.model = _uncompiled(instance_of("model", model, nn.Module, "a torch module"))
        self.root = self.model.module if isinstance(self.model, DistributedDataParallel) else self.model
        self.modules = list(self.root.modules())
        models = (module for module in self.modules if isinstance(module, transformers.PreTrainedModel))
        self.language_model: PreTrainedModel = next(
            (one for one in models if one.get_output_embeddings() is not None), None
        )
        if self.language_model is None:
            raise InputError(f"a {type(self.root).__name__} holds no transformers model with a language head")
        self.head: nn.Module = self.language_model.get_output_embeddings()
        self.embedding: nn.Module = self.language_model.get_input_embeddings()
        self.config = self.language_model.config.get_text_config()
        self._forward = self.root.forward if _uncompiled(self.root) is self.root else _uncompiled(self.root)
        self._sharded = [module for module in self.modules if isinstance(module, FSDPModule)]
        weight = next(self.embedding.parameters())
        # FSDP2 may keep its shards on the CPU, and computes where its mesh is.
        mesh = getattr(weight, "device_mesh", None)
        self.device = weight.device if mesh is None else torch.device(mesh.device_type)

    def call(self, work: Callable[[], Tensor], *, past_ddp: bool = False) -> Tensor:
        """Run `work` as the root's forward pass. DDP then sees one pass, however many `work` makes."""
        results = []

        def forward(_: Tensor) -> Tensor:
            results.append(work())
            return results[0]

        # After `model.compile()`, torch would trace `work` itself.
        with replaced_forward(self.root, torch.compiler.disable(forward)):  # type: ignore[no-untyped-call]
            output: Tensor = (self.root if past_ddp else self.model)(torch.zeros(1, device=self.device))
        if not torch.is_grad_enabled():  # FSDP2 keeps the root's weights gathered for a backward pass
            self._reshard()
        # FSDP2 may round what a module returns. Its hooks are on the tensor from before that.
        return output if output.dtype == results[0].dtype else results[0]

    def logits(self, tokens: Ints, attention: TreeAttention | None = None) -> Tensor:
        """Within `call`, one pass: over a row as the model would run it, or over the tree of `attention`."""
        inputs = {"input_ids": torch.tensor(tokens, device=self.device)[None], "use_cache": False}
        with contextlib.ExitStack() as stack:
            if attention is not None:
                positions = torch.tensor(attention.tree.positions, device=self.device)[None]
                inputs |= {"position_ids": positions, "tree_attention": attention}
                stack.enter_context(replaced_attention(self.config))
            logits: Tensor = self._forward(**inputs).logits
        return logits

    def from_head(
        self,
        tokens: Ints,
        attention: TreeAttention | None,
        use: Callable[[Tensor, Operation], Tensor],
        width: int,
    ) -> Tensor:
        """One pass in which `use(hidden states, the head's forward)` stands in for the head. Returns its result.

        FSDP2 has a module's weights only during its forward pass, and gathers them again when the backward pass
        reaches what it returned. So the result is made inside the head, and both head and model return it.
        """
        results = []
        head, language_model = self.head.forward, self.language_model.forward

        def in_head(states: Tensor) -> Tensor:
            results.append(use(states[0], head))
            return results[0]

        def after_head(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
            return output.new_zeros(1, 1, width)  # for the model to scale or cap

        def in_language_model(*args: object, **kwargs: object) -> object:
            output = language_model(*args, **kwargs)
            output.logits = results[0]
            return output

        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced_forward(self.head, in_head))
            stack.enter_context(self.head.register_forward_hook(after_head))
            if self.language_model is not self.root:
                stack.enter_context(replaced_forward(self.language_model, in_language_model))
            self.logits(tokens, attention)
        return results[0]

    def shard_groups(self) -> "list[dist.ProcessGroup]":
        """The process groups that FSDP2 talks to in every pass. Empty without FSDP2."""
        if not self._sharded:
            return []
        self._reshard()
        meshes = [one.device_mesh for one in self.root.parameters() if hasattr(one, "device_mesh")]
        return [group for mesh in dict.fromkeys(meshes) for group in mesh.get_all_groups()]

    def highest(self, count: int, groups: "Sequence[dist.ProcessGroup]") -> int:
        """The highest `count` of any rank."""
        highest = torch.tensor(count, device=self.device)
        for group in groups:
            dist.all_reduce(highest, dist.ReduceOp.MAX, group)
        return int(highest)

    def _reshard(self) -> None:
        for module in self._sharded:
            module.reshard()


def _uncompiled(module: nn.Module) -> nn.Module:
    """A model that was compiled as a whole would not notice that its head is replaced."""
    return dict(module.named_children()).get("_orig_mod", module)


@contextlib.contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., object]) -> Iterator[None]:
    attributes = vars(module)
    before = attributes.get("forward")  # accelerate, for one, sets its own
    attributes["forward"] = forward
    try:
        yield
    finally:
        del attributes["forward"]
        if before is not None:
            attributes["forward"] = before
