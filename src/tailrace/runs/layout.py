"""The files of a run folder, and `run.json`, which says that it is one."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from tailrace.errors import FormatError, InputError

VERSION = 1
FORMAT = "tailrace run"
HEADER = "run.json"
JOURNAL = "journal.jsonl"
SAMPLES = "samples"
# Whatever is unfinished stays out of `samples`, where other readers would find it.
DRAFTS = ".drafts"
WIDENED = f"{DRAFTS}/widened"  # the next `samples`; whole if there is no `samples`


def shard_name(number: int) -> str:
    return f"{number:06d}.parquet"


def samples_of(folder: Path) -> Path:
    """Where the shards are, also between the two renames that replace them all."""
    between = not (folder / SAMPLES).exists() and (folder / WIDENED).exists()
    return folder / (WIDENED if between else SAMPLES)


def open_shard(folder: Path, number: int) -> BinaryIO:
    for _ in range(2):  # a writer may make each of those renames just as we look
        with suppress(FileNotFoundError):
            return (samples_of(folder) / shard_name(number)).open("rb")
    return (samples_of(folder) / shard_name(number)).open("rb")


def read_settings(folder: Path) -> dict[str, Any]:
    try:
        header = json.loads((folder / HEADER).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        reason = f"it has no {HEADER}" if folder.is_dir() else "there is no such folder"
        raise InputError(f"{folder} is not a run folder: {reason}") from None
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{folder} is not a run folder: its {HEADER} is not JSON: {error}") from None
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise FormatError(f"{folder} is not a run folder: tailrace did not write its {HEADER}")
    version, settings = header.get("version"), header.get("settings")
    if isinstance(version, int) and version > VERSION:
        raise FormatError(
            f"{folder} is from a newer release: it has version {version}, and this one reads up to {VERSION}"
        )
    if version != VERSION or not isinstance(settings, dict):
        raise FormatError(f"{folder / HEADER} is damaged: it needs a version and settings")
    return settings


def write_settings(folder: Path, settings: dict[str, Any]) -> None:
    draft = folder / DRAFTS / HEADER
    draft.write_text(
        json.dumps({"format": FORMAT, "version": VERSION, "settings": settings}, indent=2) + "\n"
    )
    sync(draft)
    draft.replace(folder / HEADER)
    sync(folder)


def sync(path: Path) -> None:
    """Make a file's content, or a folder's names, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
