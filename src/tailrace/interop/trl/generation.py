"""`rollout_func`: the trainer's prompts and settings to the engines, and their samples back to every rank."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tailrace.batch import Batch
from tailrace.collectives import gather_lists
from tailrace.errors import InputError, RolloutError
from tailrace.interop.trl import weights
from tailrace.interop.trl.ahead import Ahead, Prompts, Tokens
from tailrace.interop.trl.correction import correct_loss
from tailrace.rollout import Rollout, Sampling

if TYPE_CHECKING:
    from trl import GRPOTrainer

_COLUMNS = {"prompt_ids": "prompt_ids", "completion_ids": "response_ids", "logprobs": "logprobs"}
_Output = dict[str, list[list[float]]]


class _Served(NamedTuple):
    outputs: list[_Output]  # for each rank
    logprobs: str  # their kind


def rollout_func(
    rollout: Rollout | None, *, folder: str | os.PathLike[str] | None = None
) -> Callable[[Prompts, "GRPOTrainer"], _Output]:
    """For `GRPOTrainer(rollout_func=...)`: samples as the trainer's config says, from its current weights.

    With the rollout's `max_staleness`, so many batches are generated ahead while the trainer works.

        with tr.Rollout([tr.engines.Local(model)], max_staleness=1) as rollout:
            trl.GRPOTrainer(model, reward, config, dataset, rollout_func=rollout_func(rollout)).train()

    Args:
        rollout: Serves all ranks from the main process. The other processes pass None.
        folder: Where the engines read the weights: `engine-weights` in the trainer's `output_dir` by default.
    """
    if not isinstance(rollout, Rollout | None):
        raise InputError(f"rollout must be a Rollout, not {rollout!r:.80}")
    loaded: object = None
    ahead: Ahead | None = None

    def sample(prompts: Prompts, tokens: Tokens, sampling: Sampling, trainer: "GRPOTrainer") -> Batch:
        """TRL has already repeated each prompt `num_generations` times, whatever its docstring says."""
        nonlocal ahead
        assert rollout is not None
        if not (rollout.max_staleness and trainer.is_in_train and trainer.model.training):
            return rollout.generate(tokens, n=1, sampling=sampling)
        if ahead is None or ahead.state is not trainer.state:
            ahead = Ahead(rollout, trainer, partial(_tokens, trainer=trainer))
        return ahead.generate(prompts, tokens, sampling)

    def generate(prompts: Prompts, trainer: "GRPOTrainer") -> _Output:
        nonlocal loaded
        sampling, accelerator, current = _sampling(trainer), trainer.accelerator, weights.weights_key(trainer)
        shares, stale = zip(*gather_lists([(_tokens(prompts, trainer), current != loaded)]), strict=True)
        gathered = weights.gather(trainer) if any(stale) else None

        def serve() -> _Served:
            if rollout is None:
                raise InputError("the main process must give rollout_func a Rollout, not None")
            if any(stale):
                path = Path(folder or Path(trainer.args.output_dir, "engine-weights")).absolute()
                weights.save(trainer, gathered, path)
                rollout.update_weights(path)
            batch = sample(prompts, [tokens for share in shares for tokens in share], sampling, trainer)
            parts = batch.split([len(share) for share in shares])
            outputs = [{key: part[column].tolist() for key, column in _COLUMNS.items()} for part in parts]
            return _Served(outputs, batch.info["logprobs"])

        served = _from_main(serve, accelerator.is_main_process)
        loaded = current
        correct_loss(trainer, served.logprobs)
        return served.outputs[int(accelerator.process_index)]

    return generate


def _from_main(work: Callable[[], _Served], main: bool) -> _Served:
    """The main process's result on every rank. If it fails, all raise, so that none waits for it."""
    try:
        own: list[_Served | str] = [work()] if main else []
    except Exception as error:
        gather_lists([f"{type(error).__name__}: {error}"])
        raise
    [result] = gather_lists(own)
    if isinstance(result, str):
        raise RolloutError(f"the main process could not generate: {result}")
    return result


def _sampling(trainer: "GRPOTrainer") -> Sampling:
    args = trainer.args
    unsupported = {
        f"min_p={args.min_p}": args.min_p,
        f"repetition_penalty={args.repetition_penalty}": args.repetition_penalty != 1,
        f"generation_kwargs={args.generation_kwargs}": args.generation_kwargs,
        "max_completion_length=None": args.max_completion_length is None,
        "use_vllm=True (give the Rollout tr.engines.VLLM instead)": args.use_vllm,
        "tools or environments": trainer.tools or trainer.environment_factories,
        "a PEFT model that is quantized, sharded or has no merge_and_unload": weights.unmergeable(trainer),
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


def _tokens(prompts: Prompts, trainer: "GRPOTrainer") -> Tokens:
    """As TRL encodes them for its own generation."""
    tokenizer = trainer.processing_class
    if isinstance(prompts[0], str):
        return list(tokenizer(text=prompts)["input_ids"])
    options = {"chat_template": trainer.chat_template, **trainer.chat_template_kwargs}
    return list(tokenizer.apply_chat_template(prompts, add_generation_prompt=True, **options)["input_ids"])
