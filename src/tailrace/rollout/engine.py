"""What a rollout asks of an inference engine: token ids in; token ids, logprobs and a finish reason out."""

import os
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tailrace._checks import real_number, whole_number
from tailrace.errors import InputError
from tailrace.weights import Weights


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How tokens are drawn. Temperature 0 is greedy; `top_k=None` and `top_p=1` keep every token.

        tr.Rollout(engines, sampling=tr.Sampling(max_new_tokens=1024, temperature=0.7))

    A sample ends on one of `stop_tokens`, or on the model's own end tokens unless `ignore_eos`.
    It also ends on the token that completes one of the strings in `stop`, which needs the rollout's
    `tokenizer`. The token that ends it is part of the response.
    """

    max_new_tokens: int = 256
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    stop_tokens: Sequence[int] = ()
    ignore_eos: bool = False
    stop: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.stop_tokens, Iterable):
            raise InputError(f"stop_tokens must be a list of token ids, not {self.stop_tokens!r}")
        stop = tuple(self.stop) if isinstance(self.stop, list | tuple) else (self.stop,)
        if not all(isinstance(text, str) and text for text in stop):
            raise InputError(f"stop must be a list of strings that are not empty, not {self.stop!r:.80}")
        # Plain Python values, since numpy's would not reach an engine.
        plain = {
            "max_new_tokens": whole_number("max_new_tokens", self.max_new_tokens, 1),
            "temperature": real_number("temperature", self.temperature, 0),
            "top_p": real_number("top_p", self.top_p, 0, 1, above=True),
            "top_k": None if self.top_k is None else whole_number("top_k", self.top_k, 1),
            "stop_tokens": tuple(whole_number("a stop token", token, 0) for token in self.stop_tokens),
            "stop": stop,
        }
        for name, value in plain.items():
            object.__setattr__(self, name, value)


def checked_sampling(sampling: object, default: Sampling, decodes: bool) -> Sampling:
    if not isinstance(sampling, Sampling | None):
        raise InputError(f"sampling must be a Sampling, not {sampling!r:.80}")
    if sampling and sampling.stop and not decodes:
        raise InputError("stop strings need the text of the tokens: give the Rollout a `tokenizer`")
    return sampling or default


@dataclass(frozen=True, kw_only=True, slots=True)
class Request:
    """One attempt at one turn. The rollout applies `sampling.stop` itself, so an engine may ignore it."""

    id: str  # never used again, not even when the sample continues
    tokens: Sequence[int]  # the prompt, then the response so far
    budget: int  # the most tokens to add; it overrides `sampling.max_new_tokens`
    seed: int = 0  # below 2**63
    offset: int = 0  # how many of `tokens` are response
    sampling: Sampling = Sampling()
    interval: int = 1  # how many tokens it may hold back, to send them in one result


@dataclass(frozen=True, kw_only=True, slots=True)
class Result:
    """The tokens that a request has gained since its previous result, with a logprob for each."""

    tokens: Sequence[int] = ()
    logprobs: Sequence[float] = ()
    finish_reason: str | None = None  # on the last result only: "stop", "length" or "abort"
    # The engine's work since the previous result. An engine that does not know leaves these at 0.
    prefill_tokens: int = 0  # tokens of the request that it read into its cache
    cached_tokens: int = 0  # tokens of the request that were in its cache already
    steps: int = 0  # forward passes since it last reported any; fewer than the tokens if drafts were accepted


@dataclass(frozen=True, kw_only=True)
class Costs:
    """An engine's speed in seconds. The defaults are a roofline model of 8B parameters on one H100."""

    step: float = 7e-3  # a decode step costs this,
    sequence: float = 3e-5  # plus this for each running sequence,
    token: float = 6e-8  # plus this for each cached token
    prefill: float = 3e-5  # for each token read into the cache

    def __post_init__(self) -> None:
        for name, seconds in vars(self).items():
            real_number(f"the {name} cost", seconds, 0)


@dataclass(frozen=True, kw_only=True)
class Specs:
    """What an engine knows about itself. None means unknown, or no limit."""

    context: int | None = None  # the most tokens in a prompt and its response together
    vocabulary: int | None = None  # token ids are below this
    max_sequences: int = 256  # how many requests run at once; more wait in the engine
    max_tokens: int | None = None  # how many tokens its cache holds
    costs: Costs = Costs()
    logprobs: str = "after_temperature"  # or "raw", before it, or "processed", after top-k and top-p too
    device: str | None = None  # as in torch.cuda.get_device_name
    flops_per_token: float | None = None  # of one forward pass
    model: str | None = None  # the name or the folder that its weights came from
    instance: str | None = None  # names the server's process: if it changes, the weights were lost
    restart_seconds: float | None = None  # how long a restart is waited for, if it runs a process of its own

    def meaning(self, sampling: Sampling) -> str:
        """The kind of its logprobs under a sampling. At temperature 1, say, "raw" ones are "after_temperature"."""
        same = {
            "raw": sampling.temperature in (0, 1),
            "processed": sampling.top_k is None and sampling.top_p == 1,
        }
        return "after_temperature" if same.get(self.logprobs) else self.logprobs


class Engine(ABC):
    """The base of every engine. A subclass needs only `generate`, which yields a `Result` for each few tokens.

    A rollout calls all of these methods on one event loop, in a thread of its own, so none may block.
    """

    virtual = False  # true where it only ever waits on the loop's timers, so that time can be skipped

    async def start(self, *, index: int = 0, count: int = 1) -> Specs:
        """Get ready to generate, as number `index` of the pool's `count` engines of this class."""
        return Specs()

    @abstractmethod
    def generate(self, request: Request) -> AsyncGenerator[Result, None]:
        """Stream one sample, as an async generator. Many run at once.

        Raise `InputError` for a request that it can never serve, and `EngineError` when the engine fails.
        """

    async def cancel(self, request_id: str) -> None:  # noqa: B027
        """Stop work on a request. If its stream is still open, it ends with "abort". Ignore unknown ids."""

    async def check(self) -> None:  # noqa: B027
        """Raise `EngineError` if it is dead, or may have restarted since `start`. It is then started again."""

    async def vet_weights(self, source: Path | Weights) -> None:  # noqa: B027
        """Raise `InputError` if it would refuse this folder, snapshot or adapter. Change nothing.

        This comes before any engine is paused, so requests may be running, or its memory may be released.
        """

    async def load_weights(self, folder: str | os.PathLike[str]) -> None:
        """Take the weights that `save_pretrained` wrote, and forget any adapter and what was cached.

        No request is running. Here and in the next two methods, `InputError` means that nothing has changed.
        After any other error it is closed and started again, and gets no work until it has loaded whole weights.
        """
        raise InputError(f"{type(self).__name__} cannot load weights")

    async def load_snapshot(self, weights: Weights) -> None:
        """As `load_weights`, for a whole model in shared memory. Keep `weights` only while you read from it."""
        await self.load_weights(weights.folder)

    async def load_adapter(self, weights: Weights) -> None:
        """Serve the last whole weights with this LoRA adapter in place of any other. Forget what was cached."""
        raise InputError(f"{type(self).__name__} cannot load an adapter: merge it into the model first")

    async def drop_cache(self) -> None:  # noqa: B027
        """Forget what was cached, since the user has changed the weights in a `paused` block."""

    async def release_memory(self) -> None:  # noqa: B027
        """Give up the device's memory. No request is running, and none comes until `restore_memory`.

        Meanwhile only `vet_weights` and `close` are called. `InputError` means that it cannot, and is unchanged.
        """

    async def restore_memory(self) -> None:  # noqa: B027
        """Be ready to generate again, with the weights and the adapter that it had at `release_memory`."""

    async def token_logprobs(self, tokens: Sequence[int]) -> Sequence[float]:
        """The logprob at temperature 1 of each token but the first, given those before it. Requests may run."""
        raise InputError(f"{type(self).__name__} cannot give the logprobs of given tokens")

    async def close(self) -> None:  # noqa: B027
        """Release everything. This is also called after a `start` that failed or was cancelled."""
