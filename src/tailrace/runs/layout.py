"""The files of a run folder, and `run.json`, which says that it is one."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from tailrace._dynamic import Json
from tailrace.errors import FormatError, InputError

VERSION = 1
FORMAT = "tailrace run"
HEADER = "run.json"
JOURNAL = "journal.jsonl"
SAMPLES = "samples"
# Whatever is unfinished stays out of `samples`, where other readers would find it.
DRAFTS = ".drafts"
NEXT_SAMPLES = f"{DRAFTS}/widened"  # complete whenever there is no `samples`
NEXT_HEADER = f"{DRAFTS}/{HEADER}"

Settings = dict[str, Json]


def shard_name(number: int) -> str:
    return f"{number:06d}.parquet"


def shards_folder(folder: Path) -> Path:
    """Where the shards are, also in the middle of `swap_samples`."""
    return folder / (NEXT_SAMPLES if _is_swapping(folder) else SAMPLES)


def swap_samples(folder: Path) -> None:
    """Put the drafted samples in place, and with them the drafted settings if there are any.

    The first rename commits both. From then on readers take the drafts, and `finish_swap` completes the rest.
    """
    sync(folder / NEXT_SAMPLES)
    (folder / SAMPLES).rename(folder / DRAFTS / "replaced")
    finish_swap(folder)


def finish_swap(folder: Path) -> None:
    if _is_swapping(folder):
        if (folder / NEXT_HEADER).exists():
            (folder / NEXT_HEADER).replace(folder / HEADER)
        (folder / NEXT_SAMPLES).rename(folder / SAMPLES)
        sync(folder)


def _is_swapping(folder: Path) -> bool:
    return not (folder / SAMPLES).exists() and (folder / NEXT_SAMPLES).exists()


def open_shard(folder: Path, number: int) -> BinaryIO:
    for _ in range(2):  # `swap_samples` has two renames, and either may come between the look and the opening
        with suppress(FileNotFoundError):
            return (shards_folder(folder) / shard_name(number)).open("rb")
    return (shards_folder(folder) / shard_name(number)).open("rb")


def read_settings(folder: Path) -> Settings:
    try:
        header = json.loads(_header_bytes(folder))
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


def _header_bytes(folder: Path) -> bytes:
    if _is_swapping(folder):
        with suppress(FileNotFoundError):
            return (folder / NEXT_HEADER).read_bytes()
    return (folder / HEADER).read_bytes()


def differences(held: Settings, wanted: Settings) -> dict[str, str]:
    """Each setting that differs between a folder and a caller, with words that say how."""

    def shown(settings: Settings, name: str) -> str:
        return f"{settings[name]!r:.80}" if name in settings else "unset"

    names = [name for name in held | wanted if held.get(name, ...) != wanted.get(name, ...)]
    return {name: f"{name} is {shown(held, name)} there and {shown(wanted, name)} here" for name in names}


def draft_settings(folder: Path, settings: Settings) -> None:
    draft = folder / NEXT_HEADER
    draft.parent.mkdir(exist_ok=True)
    header = {"format": FORMAT, "version": VERSION, "settings": settings}
    draft.write_text(json.dumps(header, indent=2) + "\n")
    sync(draft)


def write_settings(folder: Path, settings: Settings) -> None:
    draft_settings(folder, settings)
    (folder / NEXT_HEADER).replace(folder / HEADER)
    sync(folder)


def sync(path: Path) -> None:
    """Make a file's content, or a folder's names, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
