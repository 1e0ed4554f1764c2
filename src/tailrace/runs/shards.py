"""Shards that all have one schema, since pandas and `datasets` force the first file's on the rest.

A batch that does not fit widens the schema, and the earlier shards are written again. A column that a batch
lacks is null there; one whose type varies becomes JSON text, as it does within one batch. `Batch.load` still
reads each shard.
"""

import itertools
import shutil
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from tailrace._dynamic import Row
from tailrace._prompt_rows import beside
from tailrace.batch import Batch, Ragged, cells
from tailrace.batch.batch import need_batch
from tailrace.batch.columns import same
from tailrace.errors import InputError
from tailrace.rollout.assemble import DECODED
from tailrace.rollout.chain import Tokenizer
from tailrace.runs import layout
from tailrace.runs.reader import read_table

_SHARDS = "[0-9]*.parquet"
_KEY = b"tailrace"  # of the metadata that `Batch.save` writes


class _Type(NamedTuple):
    arrow: pa.DataType
    is_json: bool


_ABSENT = _Type(pa.null(), False)
_JSON = _Type(pa.string(), True)


def as_stored(batch: Batch, tokenizer: Tokenizer | None) -> Batch:
    """The rows to store. A prompt's own `id`, `response` or `segments` gets `prompt_` before its name."""
    need_batch("batch", batch)
    given, texts = dict(batch.items()), None
    if tokenizer is not None and len(batch):
        if "response_ids" not in given:
            raise InputError(f"a tokenizer needs the column 'response_ids', and the batch has {list(given)}")
        responses = given["response_ids"]
        texts = [tokenizer.decode(responses[row], skip_special_tokens=True) for row in range(len(batch))]
    is_decoded = batch.info.get("response") == DECODED
    if "response" in given and (is_decoded or (texts is not None and same(list(given["response"]), texts))):
        # The column is the model's, and not a prompt's.
        decoded = given.pop("response")
        texts = decoded if texts is None else texts
    own: Row = {"id": None, "response": texts}
    if tokenizer is not None and _has_episodes(batch):
        own["segments"] = _segments(batch, tokenizer)
    columns = beside(own, given)
    del columns["id"]
    if texts is None:
        del columns["response"]
    return Batch(columns, ids=batch.ids, info=batch.info)


def _has_episodes(batch: Batch) -> bool:
    kinds: dict[str, type] = {"chain": torch.Tensor, "turns": torch.Tensor}
    kinds |= dict.fromkeys(("prompt_ids", "response_ids", "response_mask"), Ragged)
    return len(batch) > 0 and all(name in batch and isinstance(batch[name], kinds[name]) for name in kinds)


def _segments(batch: Batch, tokenizer: Tokenizer) -> list[list[dict[str, object]]]:
    """Each row's input, then its response cut wherever the mask changes. Special tokens show the roles."""

    @cache  # siblings share their input, and the template's tokens between turns recur
    def text(ids: tuple[int, ...]) -> str:
        return tokenizer.decode(list(ids), skip_special_tokens=False)

    rows = []
    columns = (batch[name].tolist() for name in ("prompt_ids", "response_ids", "response_mask"))
    for prompt, response, mask in zip(*columns, strict=True):
        segments, start = [{"text": text(tuple(prompt)), "trained": False}], 0
        for trained, alike in itertools.groupby(mask, bool):
            stop = start + len(list(alike))
            segments.append({"text": text(tuple(response[start:stop])), "trained": trained})
            start = stop
        rows.append(segments)
    return rows


def draft(batch: Batch, path: Path, folder: Path) -> None:
    """Write a shard to `path`, and see that it and those of the run in `folder` have one schema."""
    batch.save(path)
    first = next((folder / layout.SAMPLES).glob(_SHARDS), None)
    if first is None:
        return
    old = _types(first)
    merged = _unify([path], old)
    if merged != old:  # all shards are replaced at once, so that no reader meets two schemas
        for source, target in _begin_next_samples(folder):
            _rewrite(source, target, merged)
        layout.swap_samples(folder)


def draft_changed(folder: Path, change: Callable[[Batch], Batch]) -> None:
    """Draft the next `samples`, with `change` of each shard, in one schema."""
    paths = _begin_next_samples(folder)
    for source, target in paths:
        change(Batch.load(source)).save(target)
    _unify([target for _, target in paths], {})


def _begin_next_samples(folder: Path) -> list[tuple[Path, Path]]:
    """Copy the user's own files to the next `samples`. Returns each shard's path now and there."""
    current, following = folder / layout.SAMPLES, folder / layout.NEXT_SAMPLES
    shutil.copytree(current, following, symlinks=True, ignore=shutil.ignore_patterns(_SHARDS))
    return [(path, following / path.name) for path in sorted(current.glob(_SHARDS))]


def _unify(drafts: Iterable[Path], old: Mapping[str, _Type]) -> dict[str, _Type]:
    """Give the drafts one schema that also holds the `old` one, and return it."""
    found = {path: _types(path) for path in drafts}
    merged: dict[str, _Type] = {}
    for types in (old, *found.values()):
        merged |= {name: _merge(merged.get(name, _ABSENT), one) for name, one in types.items()}
    for path, types in found.items():
        if list(merged.items()) != list(types.items()):  # the order of the columns counts too
            _rewrite(path, path, merged)
    return merged


def _types(path: Path) -> dict[str, _Type]:
    with cells.reading(str(path)), path.open("rb") as file:
        schema = pq.read_schema(file)
        described = msgspec.json.decode(schema.metadata[_KEY])["columns"]
        return {
            one["name"]: _Type(schema.field(one["name"]).type, one["kind"] == "json") for one in described
        }


def _merge(one: _Type, other: _Type) -> _Type:
    common = None if one.is_json or other.is_json else _common(one.arrow, other.arrow)
    return _JSON if common is None else _Type(common, False)


def _common(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    """The Arrow type that holds the values of both as they are, or None."""
    if one == other or pa.types.is_null(other):
        return one
    if pa.types.is_null(one):
        return other
    for is_kind, widest in ((pa.types.is_floating, pa.float64()), (pa.types.is_signed_integer, pa.int64())):
        if is_kind(one) and is_kind(other):
            return widest
    if all(isinstance(kind, pa.ListType | pa.LargeListType) for kind in (one, other)):
        item = _common(one.value_type, other.value_type)
        build = pa.list_ if pa.types.is_list(one) and pa.types.is_list(other) else pa.large_list
        return None if item is None else build(item)
    if pa.types.is_struct(one) and pa.types.is_struct(other):
        names = [field.name for field in one]
        if names == [field.name for field in other]:
            items = [_common(one.field(name).type, other.field(name).type) for name in names]
            return None if any(item is None for item in items) else pa.struct(zip(names, items, strict=True))
    return None


def _rewrite(source: Path, target: Path, types: Mapping[str, _Type]) -> None:
    """Write a shard again with these columns and types, and with metadata by which `Batch.load` reads it."""
    with source.open("rb") as file:
        table = read_table(file)
    metadata = msgspec.json.decode(table.schema.metadata[_KEY])
    described = {one["name"]: one for one in metadata["columns"]}
    arrays, metadata["columns"] = {"id": table["id"]}, []
    for name, wanted in types.items():
        array = table[name] if name in described else pa.nulls(len(table))
        description = described.get(name, {"name": name, "kind": "cells"})
        if _Type(array.type, description["kind"] == "json") != wanted:
            values = array.to_pylist()
            if wanted.is_json:
                values = [msgspec.json.encode(cells.Writer().cell(value)) for value in values]
            array = pa.array(values, wanted.arrow)
            description = {"name": name, "kind": "json" if wanted.is_json else "cells"}
        arrays[name] = array
        metadata["columns"].append(description)
    table = pa.table(arrays, metadata={_KEY: msgspec.json.encode(metadata)})
    with target.open("wb") as file:
        pq.write_table(table, file, compression="zstd", write_page_checksum=True)
    layout.sync(target)
