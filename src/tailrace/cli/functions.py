"""The user's function that a flag names, as `MODULE:FUNCTION` or `FILE.py:FUNCTION`."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from pathlib import Path
from types import ModuleType

from tailrace._checks import describe
from tailrace.errors import InputError


def load(flag: str, given: str, arguments: Sequence[str]) -> Callable[..., object]:
    """Import the function, and check that it can be called with `arguments`."""
    place, _, name = given.rpartition(":")
    is_file = place.endswith(".py")
    if not (_is_dotted(name) and (is_file or _is_dotted(place))):
        raise InputError(f"{flag} must be MODULE:FUNCTION or FILE.py:FUNCTION, not {given!r}")
    if is_file and not Path(place).is_file():
        raise InputError(f"{flag}: there is no file {place}")
    try:
        # Like a script, a file can import its neighbours.
        sys.path.insert(0, str(Path(place).absolute().parent if is_file else Path.cwd()))
        importlib.invalidate_caches()
        module = _import_file(Path(place).absolute()) if is_file else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}."):
            raise InputError(f"{flag}: no module {place!r} is in the current folder or on the path") from None
        raise InputError(f"{flag}: importing {place} raised {describe(error)}{_where(error)}") from None
    try:
        function: Callable[..., object] = attrgetter(name)(module)
    except AttributeError:
        raise InputError(f"{flag}: {getattr(module, '__file__', None) or place} has no {name!r}") from None
    try:
        inspect.signature(function).bind(*arguments)
    except ValueError:  # a compiled function may have no signature
        pass
    except TypeError as error:
        raise InputError(f"{flag}: {given} must be a function of ({', '.join(arguments)}): {error}") from None
    return function


def code_digest(function: Callable[..., object]) -> str:
    """Changes when the file that defines the function is edited, or a module beside it that has been imported."""
    while isinstance(function, partial):
        function = function.func
    files = {name: getattr(one, "__dict__", {}).get("__file__") for name, one in sys.modules.copy().items()}
    digest = hashlib.sha256()
    if own := files.get(function.__module__):
        for file in sorted({one for one in files.values() if one and Path(one).parent == Path(own).parent}):
            with suppress(OSError):
                digest.update(Path(file).read_bytes())
    return digest.hexdigest()[:16]


def _is_dotted(name: str) -> bool:
    return all(part.isidentifier() for part in name.replace("-", "_").split("."))


def _import_file(path: Path) -> ModuleType:
    """A `json.py` becomes the module `json_`, and leaves `json` as it is."""
    name = path.stem
    while name in sys.modules:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _where(error: BaseException) -> str:
    """The innermost line of a module's own code, as opposed to that of a function which it called."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    return f", at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
