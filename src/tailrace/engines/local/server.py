"""The child's main loop: handle the commands that have arrived, run a step, send its results."""

import contextlib
import math
import os
import socket
from collections.abc import Sequence
from pathlib import Path

import msgspec
import torch

from tailrace.engines.local import messages
from tailrace.engines.local.batcher import Batcher
from tailrace.engines.local.costs import measure
from tailrace.engines.local.drafts import Drafter
from tailrace.engines.local.model import Model
from tailrace.engines.local.runner import Runner, default_max_tokens
from tailrace.errors import InputError
from tailrace.rollout.engine import Specs
from tailrace.weights import decode_handle

_decode = msgspec.msgpack.Decoder(list[messages.Command]).decode


def main(parent: socket.socket) -> None:
    start, *commands = _arrived(parent, wait=True)  # more may have come while Python was starting
    assert isinstance(start, messages.Start)
    try:
        batcher, specs = _start(start)
    except InputError as error:
        parent.sendall(messages.frame([messages.Failed(start.id, str(error), bad_input=True)]))
        return
    parent.sendall(messages.frame([messages.Ready(start.id, specs)]))
    while True:
        # Answers go out before the step, which may be a long prefill.
        if answers := [answer for command in commands for answer in _handle(batcher, command)]:
            parent.sendall(messages.frame(answers))
        if results := batcher.step():
            parent.sendall(messages.frame(results))
        commands = _arrived(parent, wait=batcher.idle)


def _start(start: messages.Start) -> tuple[Batcher, Specs]:
    device = _device(start.device, start.index)
    torch.set_num_threads(start.threads or _share_of_cores(start.index, start.count))
    model = Model(start.model, dtype=start.dtype, device=device)
    sharing = math.ceil(start.count / torch.cuda.device_count()) if device.type == "cuda" else start.count
    max_tokens = start.max_tokens or default_max_tokens(model, start.max_sequences, sharing)
    runner = Runner(model, max_sequences=start.max_sequences, max_tokens=max_tokens)
    timings = measure(runner)
    specs = Specs(
        context=model.context,
        vocabulary=model.vocabulary,
        max_sequences=start.max_sequences,
        max_tokens=max_tokens,
        costs=timings.costs,
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        flops_per_token=model.flops_per_token,
        restart_seconds=1800,  # a large model may take far longer to load than the rollout's `patience`
    )
    return Batcher(runner, Drafter(start.drafts, timings.seconds)), specs


def _device(name: str | None, index: int) -> torch.device:
    gpus = torch.cuda.device_count()
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(f"cuda:{index % gpus}" if name == "cuda" and gpus else name)
        if device.type == "cuda" and gpus:
            torch.cuda.set_device(device)
        torch.zeros(1, dtype=torch.float64, device=device).item()  # the sampler sums in float64
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise InputError(f"cannot use the device {name!r}: {str(error).splitlines()[0]}") from error
    return device


def _share_of_cores(index: int, count: int) -> int:
    cores = torch.get_num_threads()
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):  # a container's quota, where there is one
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, quota // period)
    return max(1, cores // count + (index < cores % count))


def _handle(batcher: Batcher, command: messages.Command) -> Sequence[messages.Reply]:
    key = command.request.id if isinstance(command, messages.Generate) else command.id
    try:
        match command:
            case messages.Generate(request):
                batcher.add(request)
                return []
            case messages.Cancel():
                return batcher.cancel(key)
            case messages.Score(tokens):
                return [messages.Done(key, batcher.logprobs(tokens))]
            case messages.Load(folder, snapshot, only_vet):
                (batcher.vet if only_vet else batcher.load_weights)(folder or decode_handle(snapshot))
            case messages.DropCache():
                batcher.drop_cache()
            case messages.Sleep(asleep):
                batcher.set_asleep(asleep)
    except InputError as error:
        return [messages.Failed(key, str(error), bad_input=True)]
    return [messages.Done(key)]


def _arrived(parent: socket.socket, *, wait: bool) -> list[messages.Command]:
    """All the commands that have arrived; with `wait`, at least one."""
    commands: list[messages.Command] = []
    with contextlib.suppress(BlockingIOError):  # no further frame has begun
        while True:
            if commands or not wait:
                parent.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            (size,) = messages.HEADER.unpack(_read(parent, messages.HEADER.size))
            commands += _decode(_read(parent, size))
    return commands


def _read(parent: socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if not (part := parent.recv(size - len(data))):
            raise SystemExit(0)  # the parent hung up
        data += part
    return data
