"""A `Rollout` as the generator of TRL's `GRPOTrainer`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tailrace.collectives import gather_lists
from tailrace.errors import InputError, RolloutError
from tailrace.rollout import Rollout, Sampling

__all__ = ["rollout_func"]

_COLUMNS = {"prompt_ids": "prompt_ids", "completion_ids": "response_ids", "logprobs": "logprobs"}
_Output = dict[str, list[Any]]


def rollout_func(
    rollout: Rollout | None, *, folder: str | os.PathLike[str] | None = None
) -> Callable[[list[Any], Any], _Output]:
    """For `GRPOTrainer(rollout_func=...)`: samples as the trainer's config says, from its current weights.

    Args:
        rollout: Serves all ranks from the main process. The other processes pass None.
        folder: Where the engines read the weights: `engine-weights` in the trainer's `output_dir` by default.
    """
    if not isinstance(rollout, Rollout | None):
        raise InputError(f"rollout must be a Rollout, not {rollout!r:.80}")
    loaded: object = None

    def generate(prompts: list[Any], trainer: Any) -> _Output:
        nonlocal loaded
        sampling, accelerator, current = _sampling(trainer), trainer.accelerator, _weights_key(trainer)
        shares, stale = zip(*gather_lists([(_tokens(prompts, trainer), current != loaded)]), strict=True)
        # All ranks take part, since each may hold a shard.
        weights = accelerator.get_state_dict(trainer.model_wrapped) if any(stale) else None

        def serve() -> list[_Output]:
            if rollout is None:
                raise InputError("the main process must give rollout_func a Rollout, not None")
            if weights is not None:
                path = Path(folder or Path(trainer.args.output_dir, "engine-weights")).absolute()
                accelerator.unwrap_model(trainer.model).save_pretrained(path, state_dict=weights)
                rollout.update_weights(path)
            # TRL has already repeated each prompt `num_generations` times, whatever its docstring says.
            batch = rollout.generate([tokens for share in shares for tokens in share], n=1, sampling=sampling)
            parts = batch.split([len(share) for share in shares])
            return [{key: part[column].tolist() for key, column in _COLUMNS.items()} for part in parts]

        output: _Output = _from_main(serve, accelerator.is_main_process)[accelerator.process_index]
        loaded = current
        return output

    return generate


def _from_main(work: Callable[[], list[_Output]], main: bool) -> list[_Output]:
    """The main process's result on every rank. If it fails, all raise, so that none waits for it."""
    try:
        own: list[Any] = [work()] if main else []
    except Exception as error:
        gather_lists([f"{type(error).__name__}: {error}"])
        raise
    [result] = gather_lists(own)
    if isinstance(result, str):
        raise RolloutError(f"the main process could not generate: {result}")
    return list(result)


def _weights_key(trainer: Any) -> object:
    """The step alone would miss weights that are loaded between steps, as by `load_best_model_at_end`."""
    writes = [(id(weight), weight._version) for weight in trainer.model.parameters()]
    return trainer.state.global_step, writes


def _sampling(trainer: Any) -> Sampling:
    args = trainer.args
    unsupported = {
        f"min_p={args.min_p}": args.min_p,
        f"repetition_penalty={args.repetition_penalty}": args.repetition_penalty != 1,
        f"generation_kwargs={args.generation_kwargs}": args.generation_kwargs,
        "max_completion_length=None": args.max_completion_length is None,
        "use_vllm=True (give the Rollout tr.engines.VLLM instead)": args.use_vllm,
        "tools or environments": trainer.tools or trainer.environment_factories,
        "a PEFT model, since engines load whole weights": hasattr(trainer.model, "peft_config"),
        "a multimodal processor": hasattr(trainer.processing_class, "tokenizer"),
    }
    if found := [what for what, given in unsupported.items() if given]:
        raise InputError(f"rollout_func does not support {'; '.join(found)}")
    return Sampling(
        max_new_tokens=args.max_completion_length,
        temperature=args.temperature,
        top_p=args.top_p,
        top_k=args.top_k if (args.top_k or 0) > 0 else None,
        stop_tokens=trainer.eos_token_ids,
    )


def _tokens(prompts: list[Any], trainer: Any) -> list[list[int]]:
    """As TRL encodes them for its own generation."""
    tokenizer = trainer.processing_class
    if isinstance(prompts[0], str):
        return list(tokenizer(text=prompts)["input_ids"])
    options = {"chat_template": trainer.chat_template, **trainer.chat_template_kwargs}
    return list(tokenizer.apply_chat_template(prompts, add_generation_prompt=True, **options)["input_ids"])
