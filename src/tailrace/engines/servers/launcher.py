"""Starts and ends a server's process, and keeps what it last wrote."""

import asyncio
import logging
import os
import re
import shutil
import signal
import socket
import sys
import tempfile
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from tailrace._checks import real_number, whole_number
from tailrace._child import Child, printable
from tailrace.engines.servers.supervisor import Command
from tailrace.errors import EngineError, InputError

log = logging.getLogger("tailrace")
output = logging.getLogger("tailrace.server")  # every line of a server, at the level DEBUG

INSIDE = Path(__file__).with_name("inside")
POLL_SECONDS = 0.1
PROGRESS_SECONDS = 10
END_SECONDS = 30  # a process that waits for a GPU's driver may not end even when it is killed
KEPT_LINES, SHOWN_LINES, LINE_WIDTH = 1000, 20, 300
RESERVED = ("--host", "--port", "--uds", "--api-key", "--admin-api-key")
SCRATCH = "<scratch>"  # in a variable's value, stands for a folder that lasts as long as the server
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_EXCEPTION = re.compile(r"\b\w*(?:Error|Exception): .*")


class Launcher:
    """One server's command. `kind` names both the server and its module in `inside`."""

    def __init__(
        self, kind: str, model: object, devices: object, python: object, args: object, start_timeout: float
    ) -> None:
        if not isinstance(model, str | os.PathLike) or not (name := os.fspath(model)) or name.startswith("-"):
            raise InputError(f"model must be a name on the hub or a folder, not {model!r:.80}")
        if not isinstance(python, str | os.PathLike | None):
            raise InputError(f"python must be the path of an interpreter, not {python!r:.80}")
        if (found := shutil.which(Path(python).expanduser() if python else sys.executable)) is None:
            raise InputError(f"python must be the path of an interpreter, and {python!s:.200} cannot be run")
        words = (str, int, float, os.PathLike)
        if not isinstance(args, list | tuple) or not all(isinstance(word, words) for word in args):
            raise InputError(f"args must be a list of the server's flags and values, not {args!r:.80}")
        self.args = [str(word) for word in args]
        if reserved := [flag for flag in RESERVED if self.given(flag)]:
            raise InputError(f"launch chooses {reserved[0]} itself: to set it, start the server yourself")
        self.kind, self.model = kind, str(Path(name).absolute()) if Path(name).is_dir() else name
        self.devices = None if devices is None else _visible(devices)
        self.timeout = real_number("start_timeout", start_timeout, 0, above=True)
        self.flags: list[str] = []  # these come before `args`, which therefore override them
        self.defaults: dict[str, str] = {}  # variables that the user's own override
        self.variables: dict[str, str] = {}  # and those that override the user's
        self._python = str(Path(found).absolute())  # not resolved, which would leave its environment
        self._lines: deque[str] = deque(maxlen=KEPT_LINES)
        self._port: socket.socket | None = None
        self._scratch = ""
        self._child: Child | None = None
        self._reading: asyncio.Task[None] | None = None

    def given(self, *flags: str) -> bool:
        return any(word.partition("=")[0].replace("_", "-") in flags for word in self.args)

    def begin(self, keys: Mapping[str, str]) -> str:
        """Start the process, with `keys` among its variables. Returns its URL."""
        # Bound but not listening, so that the server may share it and no other socket is given it meanwhile.
        self._port = socket.socket()
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port.bind(("127.0.0.1", 0))
        port = self._port.getsockname()[1]
        if sys.platform != "linux":  # elsewhere the server could not share the port
            self._port.close()
        arguments = [self._python, "-P", "-m", f"tailrace_{self.kind.lower()}", self.model, *self.flags]
        arguments += [*self.args, "--host", "127.0.0.1", "--port", str(port)]
        self._lines.clear()
        self._child = Child("tailrace.engines.servers.supervisor", signal.SIGTERM)
        scratch = self._scratch = tempfile.mkdtemp(prefix="tailrace-server-")
        variables = self._environment(scratch) | dict(keys)
        command = Command(
            [os.fsencode(word) for word in arguments],
            [(os.fsencode(name), os.fsencode(value)) for name, value in variables.items()],
            os.fsencode(scratch),
        )
        self._reading = asyncio.create_task(self._read(self._child, command, list(keys.values())))
        return f"http://127.0.0.1:{port}"

    async def wait(self, ready: Callable[[], Awaitable[bool]]) -> None:
        """Show progress until the server is `ready`."""
        assert self._reading is not None
        showing = asyncio.create_task(self._show_progress())
        try:
            async with asyncio.timeout(self.timeout):
                while not self._reading.done() and not await ready():
                    await asyncio.sleep(POLL_SECONDS)
        except TimeoutError:
            raise EngineError(self._report(f"was not ready in start_timeout={self.timeout:g} s")) from None
        finally:
            showing.cancel()
        if self._child and self._reading and self._reading.done():
            raise EngineError(self._report(self._child.ended.result()))

    def _report(self, what: str) -> str:
        """Say `what` happened, with the server's last lines and any worker's error from far above them."""
        lines = list(self._lines)
        last = "\n".join(lines[-SHOWN_LINES:])
        # A warning may quote an error that has not happened, as vLLM's about the limit on open files does.
        above = (line for line in lines[:-SHOWN_LINES] if "WARNING" not in line)
        errors = (found[0] for line in above if (found := _EXCEPTION.search(line)))
        latest = list(dict.fromkeys(errors))[-3:]
        earlier = "".join(f"{error}\n...\n" for error in latest if error not in last)
        return f"{self.kind} {what}" + (f". Its last lines:\n{earlier}{last}" if lines else "")

    async def end(self, reason: str) -> None:
        """End the server's processes. If something went wrong, `reason` says what, and its last lines are logged."""
        child, reading, self._child, self._reading = self._child, self._reading, None, None
        try:
            if child and reading:
                what = child.ended.result() if child.ended.done() else f"is being ended, since {reason}"
                child.terminate()
                await asyncio.wait([reading], timeout=END_SECONDS)
                if reason:
                    log.warning("%s", self._report(what))
        finally:
            if child and reading:
                reading.cancel()
                child.terminate()  # a process that had only just begun may have ignored the first
                shutil.rmtree(self._scratch, ignore_errors=True)
            if self._port:
                self._port.close()

    def _environment(self, scratch: str) -> dict[str, str]:
        interface = "lo" if sys.platform == "linux" else "lo0"
        # What torchrun or a worker group set is about the trainer's ranks, and would mislead the server's.
        trainers = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+")
        variables = {name: value.replace(SCRATCH, scratch) for name, value in self.defaults.items()}
        variables |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
        variables |= {name: value for name, value in os.environ.items() if not trainers.fullmatch(name)}
        for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
            if "expandable_segments" in variables.get(name, ""):  # with which neither server can sleep
                del variables[name]
        # A server runs its own environment's tools, such as ninja, though nobody has activated that.
        for name, first in (("PATH", Path(self._python).parent), ("PYTHONPATH", INSIDE)):
            variables[name] = os.pathsep.join(filter(None, [str(first), variables.get(name)]))
        if self.devices is not None:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(self.devices)
        return variables | self.variables | {"PYTHONUNBUFFERED": "1"}

    async def _read(self, child: Child, command: Command, keys: list[str]) -> None:
        loop, rest = asyncio.get_running_loop(), b""
        with child.socket, suppress(OSError):
            child.socket.setblocking(False)
            await loop.sock_sendall(child.socket, msgspec.json.encode(command) + b"\n")
            while data := await loop.sock_recv(child.socket, 2**16):
                *lines, rest = re.split(rb"[\r\n]", rest[: 2**16] + data)
                for line in lines:
                    self._keep(line, keys)
        self._keep(rest, keys)
        await asyncio.wrap_future(child.ended)

    def _keep(self, data: bytes, keys: list[str]) -> None:
        line = _COLOUR.sub("", data.decode(errors="replace"))
        for key in keys:
            line = line.replace(key, "***")
        if line := printable(line).rstrip():
            output.debug("%s", line)
            self._lines.append(line[:LINE_WIDTH])

    async def _show_progress(self) -> None:
        began = (loop := asyncio.get_running_loop()).time()
        while True:
            last = self._lines[-1] if self._lines else self.model
            with suppress(OSError, ValueError):  # nobody may be reading
                print(f"{self.kind} is starting ({loop.time() - began:.0f} s): {last:.160}", file=sys.stderr)
            await asyncio.sleep(PROGRESS_SECONDS)


def _visible(devices: object) -> list[str]:
    """torch's numbers as CUDA's: under CUDA_VISIBLE_DEVICES=4,5 the driver's device 1 is 5."""
    if not isinstance(devices, list | tuple | range) or not devices:
        raise InputError(f"devices must be a list of GPU numbers, such as [0, 1], not {devices!r:.80}")
    numbers = [whole_number("a device", device, 0) for device in devices]
    if len(set(numbers)) < len(numbers):
        raise InputError(f"devices names a GPU twice: {numbers}")
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [str(number) for number in numbers]
    names = [name.strip() for name in visible.split(",") if name.strip()]
    if max(numbers) >= len(names):
        raise InputError(f"there is no device {max(numbers)} under CUDA_VISIBLE_DEVICES={visible}")
    return [names[number] for number in numbers]
