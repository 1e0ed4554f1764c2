"""The process that is rank 0 of a broadcast. It sends byte ranges of a snapshot's file, straight from the memory.

A collective cannot be interrupted, but a process can be killed. Its peers then get an error at once.
Each message in either direction is a line of JSON. A failure ends the process, whose output tells why.
"""

import json
import mmap
import socket
from collections import deque
from datetime import timedelta
from pathlib import Path

import torch
from torch.distributed import Work

from tailrace.engines.servers.inside.tailrace_vllm import BUCKET_SECONDS, Group, address_towards, join

IN_FLIGHT = 2  # buckets, so that one is read and copied to the GPU while the other is sent


def main(driver: socket.socket) -> None:
    def tell(message: object) -> None:
        driver.sendall(json.dumps(message).encode() + b"\n")

    messages = map(json.loads, driver.makefile("rb"))
    host, name, size, gpu = next(messages)
    address, backend = address_towards(host), "nccl" if gpu and torch.cuda.is_available() else "gloo"
    # Given a port alone, the store would listen on every interface.
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family)
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore(  # type: ignore[attr-defined]
        address,
        port,
        is_master=True,
        timeout=timedelta(seconds=BUCKET_SECONDS),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=False,
    )
    tell({"host": address, "port": port, "backend": backend})
    group = join(store, name, 0, size, backend, address)
    tell(None)
    for path, ranges in messages:
        _send(group, path, ranges, "cuda" if backend == "nccl" else "cpu")
        tell(None)


def _send(group: Group, path: str, ranges: list[tuple[int, int]], device: str) -> None:
    """The mapping ends with this call, so that it does not keep the snapshot alive."""
    in_flight: deque[Work] = deque()
    with Path(path).open("rb") as file:
        data = torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), dtype=torch.uint8)
    for start, end in ranges:
        if len(in_flight) == IN_FLIGHT:
            _finish(in_flight.popleft(), device)
        in_flight.append(group.broadcast(data[start:end].to(device), 0))
    for work in in_flight:
        _finish(work, device)


def _finish(work: Work, device: str) -> None:
    work.wait()
    if device == "cuda":  # where waiting only orders the streams
        torch.cuda.current_stream().synchronize()
