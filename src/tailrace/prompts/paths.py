"""The files that a path, a folder or a glob stands for."""

import glob
import os
import re
from pathlib import Path

from tailrace.errors import InputError
from tailrace.prompts.layouts import SUFFIXES, named_layout
from tailrace.prompts.text import opened

_SPLIT = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev|eval)(?![a-z])")


def is_parquet(path: Path) -> bool:
    if named_layout(path) == "parquet":
        return True
    if not os.path.isfile(path):  # noqa: PTH113  # a pipe is read only once
        return False
    with opened(path) as file:
        return bool(file.read(4) == b"PAR1")


def files_of(given: str) -> list[Path]:
    path = Path(os.path.expanduser(given))  # noqa: PTH111  # unlike Path's, these raise for no name
    if os.path.isdir(path):  # noqa: PTH112
        return _folder(path)
    if os.path.exists(path) or not re.search(r"[*?[]", given):  # noqa: PTH110
        return [path]
    found = [one for one in map(Path, glob.glob(str(path), recursive=True)) if one.is_file()]  # noqa: PTH207
    if not found:
        raise InputError(f"cannot read {given}: no file matches")
    return sorted(found, key=_by_number)


def _folder(folder: Path) -> list[Path]:
    """Its Parquet files, or else its text files, if they are parts of one whole."""
    names = [path.relative_to(folder) for path in folder.rglob("*") if named_layout(path) and path.is_file()]
    names = [name for name in names if not any(part.startswith((".", "_")) for part in name.parts)]
    names = sorted([name for name in names if named_layout(name) == "parquet"] or names, key=_by_number)
    if not names:
        raise InputError(f"{folder} holds no file that ends in {', '.join(SUFFIXES)}")
    kinds = {(name.suffix.lower(), *_SPLIT.findall(str(name).lower())[-1:]): name for name in names[::-1]}
    if len(kinds) > 1:
        one, other, *_ = sorted(kinds.values())
        raise InputError(
            f"{folder} holds both {one} and {other}, which may not belong together: name a file, or a glob"
        )
    return [folder / name for name in names]


def _by_number(path: Path) -> tuple[str, Path]:
    """Part 2 comes before part 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), path
