"""Damaged messages, chunks and checkpoints give a tailrace error or a result, and never a crash or a hang."""

import contextlib
import random
import socket
from pathlib import Path

import numpy as np
import pytest
from store_rows import every_kind, rows, task

import tailrace as tr
from tailrace.store import checkpoint, chunks, wire
from tailrace.store import messages as m
from tailrace.store.ledger import Ledger

STORED = Path(__file__).parent / "stored" / "version-1.store"


def damaged(data, count):
    source = random.Random(0)
    for _ in range(count):
        copy = bytearray(data)
        for _ in range(source.choice([1, 1, 2, 5])):
            at = source.randrange(len(copy))
            noise = source.choice([source.randbytes(1), bytes([copy[at] ^ 1]), b"\0", b"\xff" * 8])
            copy[at : at + source.choice([len(noise)] * 9 + [0])] = noise
        yield bytes(copy[: source.randrange(len(copy))] if source.random() < 0.05 else copy)


def requests():
    written = chunks.ChunkWriter(rows(3), "p").put
    put = ("p", ["a", "b", "c"], written.columns, written.sizes, [0, 0, "g"])
    return [
        m.Put(*put),
        m.Put(*put, replacing=1),
        m.Get("p", ["c", "a"], ["tokens"]),
        m.Claim("p", "t", ["tokens"], tokens=3, by=["tokens"], readers=m.Readers(0, 2), rank=1),
        m.Claim("p", "t", ["tokens"], groups=1, group_size=2),
        m.Finish(False, "why"),
        m.Finish(True),
        m.Declare("p", ["t"]),
        m.Restore("p", m.State(True, ["t"], {"t": m.Progress(1, ["a"], {"b": "why"}, {"b": 2})})),
        m.Drop("p", ["a", "b"]),
        m.Seal("p"),
        m.Snapshot(),
        m.Clear("p"),
    ]


def test_requests():
    outcomes = set()
    valid = requests()
    for number, request in enumerate(valid):
        for data in damaged(m.encode(request), 300):
            try:
                changed = m.request(data)
            except tr.FormatError:
                continue
            ledger = Ledger(m.Settings(1000, 1))
            for step in [valid[0], changed, *valid[number:]]:
                outcomes.add(type(m.reply(m.encode(ledger.handle(step, [b"payload"], "me")[0]))))
            for name in list(ledger.partitions):
                ledger.handle(m.Clear(name))
            assert ledger.live_bytes == ledger.held_bytes == len(ledger.chunks) == 0
    assert outcomes >= {m.Done, m.Refused, m.Waiting, m.Found, m.Granted}


def test_frames_on_the_socket():
    with tr.Store.local() as store:
        meta = store.put(every_kind())
        for message in map(m.encode, requests()[:3]):
            frame = (
                wire.PREFIX.pack(wire.MAGIC, len(message), 1) + (3).to_bytes(8, "little") + message + b"abc"
            )
            for data in damaged(frame, 200):
                with socket.socket(socket.AF_UNIX) as connection:
                    connection.connect(f"\0{store._link.name}")
                    connection.sendall(data)
                    with contextlib.suppress(ConnectionError):
                        connection.shutdown(socket.SHUT_WR)
                        while connection.recv(4096):
                            pass
        assert store.get(meta).equals(every_kind())
        child = store._link.child
    assert "Traceback" not in child.ended.result()


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 1], [2, 0, 1] * 30])
def test_chunks(order):
    batch = every_kind()
    packed = chunks.ChunkWriter(batch, "p")
    places = np.array([[[1, row]] * len(batch.columns) for row in order])
    found = m.Found("p", [], packed.put.columns, places.tobytes(), [1])
    refused = 0
    for data in damaged(b"".join(packed.pieces), 1000):
        try:
            chunks.gather(found, batch.take(order).ids, [data])
        except tr.FormatError:
            refused += 1
    assert 300 < refused < 1000


def test_checkpoints(tmp_path):
    original = STORED.read_bytes()
    cut = [original[:size] for size in range(0, len(original), 13)]
    for data in {*damaged(original, 500), *cut, original[:-8], original + b"x"} - {original}:
        (tmp_path / "store").write_bytes(data)
        with pytest.raises(tr.FormatError), checkpoint.read(tmp_path / "store") as (_, batches):
            list(batches)


def test_a_checkpoint_of_version_1_loads():
    with tr.Store.load(STORED) as store:
        assert store.get(every_kind().ids, partition="eval").equals(every_kind())
        assert store.get(rows(4).ids).equals(rows(4))
        assert task(store, "t")["failed"] == {"r1": "ValueError: why"}
        with store.claim("t", columns=["tokens"], rows=9, timeout=0) as meta:
            assert meta.ids == ["r2", "r3"]


def test_a_newer_checkpoint_is_refused(tmp_path):
    data = bytearray(STORED.read_bytes())
    data[8] = 2
    (tmp_path / "store").write_bytes(data)
    with pytest.raises(tr.FormatError, match="version 2"):
        tr.Store.load(tmp_path / "store")


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def fail(_):
        raise OSError("the disk is full")

    (tmp_path / "store").write_bytes(b"old")
    monkeypatch.setattr(checkpoint.os, "fsync", fail)
    with tr.Store.local() as store, pytest.raises(OSError, match="disk is full"):
        store.save(tmp_path / "store")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
