"""A run folder: `run.json` says what was run, and `samples/` holds Parquet files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tailrace.errors import InputError

if TYPE_CHECKING:
    from tailrace.batch import Batch

VERSION = 1


def check_free(folder: Path) -> None:
    """Refuse a folder that holds anything, before work is spent on it."""
    try:
        if folder.exists() and any(folder.iterdir()):
            raise InputError(f"{folder} is not empty: choose another --out")
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None


def write(folder: Path, settings: Mapping[str, Any], samples: "Batch") -> None:
    (folder / "samples").mkdir()
    samples.save(folder / "samples" / "000000.parquet")
    (folder / "run.json").write_text(json.dumps({"version": VERSION, "settings": settings}, indent=2) + "\n")
