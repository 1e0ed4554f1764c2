"""The ledger against a plain model of it."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tailrace.store import ledger
from tailrace.store import messages as m

LIMIT, ATTEMPTS = 150, 2
NEEDS = {"rows": {"x"}, "tokens": {"x", "y"}, "groups": {"x", "group"}}  # each task claims in its own way
AMOUNTS = {
    "rows": {"rows": 2},
    "tokens": {"tokens": 12, "by": ["x"]},
    "groups": {"groups": 1, "group_size": 2},
}
IDS = st.lists(st.sampled_from("abcdefgh"), unique=True, min_size=1, max_size=5)
COLUMNS = st.sampled_from([["x"], ["y"], ["x", "group"], ["y", "group", "x"], ["x", "y", "group"]])


def put(ids, values, **more):
    """A value is its own length and size. The payload is the values themselves."""
    sizes = np.array([[[column[row]] * 2 for column in values.values()] for row in range(len(ids))], np.int64)
    kinds = dict.fromkeys(values, m.Kind("ragged"))
    groups = None if "group" not in values or "replacing" in more else values["group"]
    return m.Put("p", ids, kinds, sizes.tobytes(), groups, **more), [values]


def read(found, payloads, ids):
    chunks = dict(zip(found.chunks, payloads, strict=True))
    places = m.ints(found.places, len(ids), len(found.columns), 2).tolist()
    return {
        id: {name: chunks[c][name][at] for name, (c, at) in zip(found.columns, row, strict=True) if c}
        for id, row in zip(ids, places, strict=True)
    }


class Machine(RuleBasedStateMachine):
    @initialize(declared=st.sampled_from([[], ["rows"], ["rows", "tokens"]]))
    def start(self, declared):
        self.ledger = ledger.Ledger(m.Settings(LIMIT, ATTEMPTS))
        self.ledger.handle(m.Declare("p", declared))
        self.declared, self.sealed, self.owners = declared, False, 0
        self.rows, self.claims, self.moves = {}, {}, []
        self.states, self.attempts, self.acknowledged = {}, Counter(), Counter()  # by (task, id)

    def size(self):
        return sum(sum(row.values()) for row in self.rows.values())

    def having(self, task, state):
        return {id for id in self.rows if self.states.get((task, id)) == state}

    def ready(self, task):
        return {id for id in self.having(task, None) if NEEDS[task] <= self.rows[id].keys()}

    def free(self, ids):
        for id in ids:
            self.rows.pop(id, None)
            for task in NEEDS:
                self.states.pop((task, id), None), self.attempts.pop((task, id), None)
            for _, held in self.claims.values():
                held.discard(id)

    @rule(ids=IDS, columns=COLUMNS, add=st.sampled_from([True, True, False]), seed=st.integers(0, 99))
    def write(self, ids, columns, add, seed):
        random = np.random.default_rng(seed)
        values = {
            name: random.integers(0, 2 if name == "group" else 15, len(ids)).tolist() for name in columns
        }
        reply, payloads = self.ledger.handle(*put(ids, values, add=add))
        size, new = sum(map(sum, values.values())), set(ids) - self.rows.keys()
        if new and (self.sealed or not add or size > LIMIT):
            assert isinstance(reply, m.Refused)
        elif new and self.size() + size > LIMIT:
            assert isinstance(reply, m.Waiting)
        else:
            assert isinstance(reply, m.Done | m.Found)
            for row, id in enumerate(ids):
                had = set(self.rows.setdefault(id, {}))
                self.rows[id].update({name: values[name][row] for name in columns})
                for task, needs in NEEDS.items():  # a row that failed without its columns is ready with them
                    if not needs <= had and needs <= self.rows[id].keys():
                        self.states.pop((task, id), None)
            if isinstance(reply, m.Found):
                self.moves.append((reply.chunks[0], read(reply, payloads, reply.ids)))

    @precondition(lambda self: self.moves)
    @rule()
    def finish_a_late_move(self):
        chunk, rows = self.moves.pop(0)
        for id, row in rows.items():
            self.ledger.handle(*put([id], {name: [value] for name, value in row.items()}, replacing=chunk))

    @rule(ids=IDS)
    def drop(self, ids):
        self.ledger.handle(m.Drop("p", ids[:2]))
        self.free(ids[:2])

    @precondition(lambda self: self.owners > 4)
    @rule()
    def seal(self):
        self.ledger.handle(m.Seal("p"))
        self.sealed = True

    @rule(task=st.sampled_from(list(NEEDS)))
    def claim(self, task):
        self.owners += 1
        reply, _ = self.ledger.handle(
            m.Claim("p", task, sorted(NEEDS[task]), **AMOUNTS[task]), (), self.owners
        )
        ready = self.ready(task)
        groups = Counter(self.rows[id].get("group") for id in ready)
        tokens = sum(self.rows[id]["x"] for id in ready)
        full = {"rows": len(ready) >= 2, "tokens": tokens >= 12, "groups": max([0, *groups.values()]) >= 2}[
            task
        ]
        if self.sealed and not full:
            for id in self.having(task, None) - ready:
                others = [other for other in NEEDS if other in self.ledger.partitions["p"].tasks]
                states = {self.states.get((other, id)) for other in others}
                if (
                    "failed" in states
                    and "held" not in states
                    and not any(id in self.ready(o) for o in others)
                ):
                    self.states[task, id] = "failed"
        last = self.sealed and self.having(task, None) == ready
        if full or (last and ready and task != "groups"):
            ids = set(reply.ids)
            assert ids and ids <= ready and len(ids) == len(reply.ids)
            if task == "tokens":
                assert len(ids) == 1 or sum(self.rows[id]["x"] for id in ids) <= 12
            else:
                assert len(ids) == min(2, len(ready))
            assert task != "groups" or len({self.rows[id]["group"] for id in ids}) == 1
            self.claims[self.owners] = task, ids
            self.states.update({(task, id): "held" for id in ids})
        elif last and not self.having(task, "held"):
            assert reply.error == "ExhaustedError"
            self.states.update({(task, id): "failed" for id in ready})
        else:
            assert isinstance(reply, m.Waiting)

    @precondition(lambda self: self.claims)
    @rule(how=st.sampled_from(["acknowledge", "raise", "die", "cancel"]), pick=st.integers(0, 9))
    def finish(self, how, pick):
        task, ids = self.claims.pop(owner := list(self.claims)[pick % len(self.claims)])
        if how == "die":
            self.ledger.abandon(owner)
        else:
            self.ledger.handle(m.Finish(how == "acknowledge", "why" if how == "raise" else None), (), owner)
        for id in ids:
            self.attempts[task, id] += how in ("raise", "die")
            back = "failed" if self.attempts[task, id] == ATTEMPTS else None
            self.states[task, id] = "done" if how == "acknowledge" else back
            self.acknowledged[task] += how == "acknowledge"
            if self.declared and all(self.states.get((name, id)) == "done" for name in self.declared):
                self.free([id])

    @invariant()
    def it_holds_what_the_model_holds(self):
        contents, payloads = self.ledger.handle(m.Snapshot())
        found = contents.partitions[0][0] if contents.partitions else None
        assert (read(found, payloads, found.ids) if found else {}) == self.rows
        assert len(payloads) == len(self.ledger.chunks)
        stats = self.ledger.handle(m.GetStats())[0].stats
        assert stats["bytes"] == self.size()
        assert stats["held_bytes"] == sum(sum(map(sum, payload.values())) for payload in payloads)
        for task, counts in stats["partitions"].get("p", {"tasks": {}})["tasks"].items():
            assert counts["failed"].keys() == self.having(task, "failed")
            assert (counts["ready"], counts["claimed"]) == (
                len(self.ready(task)),
                len(self.having(task, "held")),
            )
            assert counts["lacking"] == len(self.having(task, None) - self.ready(task))
            assert counts["acknowledged"] == self.acknowledged[task]


@pytest.fixture(autouse=True)
def move_every_sparse_chunk(monkeypatch):
    monkeypatch.setattr(ledger, "SLACK", -10_000)


TestLedger = Machine.TestCase
TestLedger.settings = settings(max_examples=100, stateful_step_count=60)
