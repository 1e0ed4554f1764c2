import itertools
import json
import random
import threading
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

import tailrace as tr

PROMPTS = [{"prompt_ids": [100 + row], "row": row} for row in range(8)]
STORED = Path(__file__).parent / "stored" / "curriculum-2.json"


def rollout(paces=(1,), **options):
    engines = [
        tr.engines.Simulated(
            lambda _, seed: 1 + seed % 50, costs=tr.engines.Costs(step=pace / 100), max_sequences=1 + pace
        )
        for pace in paces
    ]
    return tr.Rollout(engines, **{"n": 2, **options})


def even_rows_are_solved(group):
    return [1.0, float(group["row"][0] % 2 == 0)]


def by_length(group):
    return (group["response_ids"].lengths % 3 > 0) * 1.0


def rows_of(stream):
    return [batch["row"][::2] for batch in stream]


class Moody(tr.Curriculum):
    """Each answer depends on all that it has seen and been asked, in their order."""

    def __init__(self):
        self.mood = 0

    def observe(self, group):
        self.mood = hash((self.mood, group["row"][0], group["reward"].sum().item()))

    def wants(self, row):
        self.mood = hash((self.mood, row["prompt_index"], row["epoch"]))
        return random.Random(self.mood).random() < 0.7

    def state_dict(self):
        return {"mood": self.mood}

    def load_state_dict(self, state):
        self.mood = state["mood"]


class Streams(RuleBasedStateMachine):
    """One stream is taken undisturbed. Another, on other engines, is restarted and taken in parts."""

    paces = st.lists(st.integers(1, 9), min_size=1, max_size=3)

    @initialize(
        weights=st.sampled_from([None, (1, 1), (0.7, 0.3), (1, 5)]),
        curriculum=st.sampled_from([Moody, lambda: tr.Curriculum(rest=1), lambda: None]),
        keep=st.sampled_from([None, tr.rewards_differ]),
        fails=st.booleans(),
        staleness=st.integers(0, 2),
        groups=st.integers(1, 4),
        epochs=st.sampled_from([None, 2, 5]),
        paces=paces,
    )
    def begin(self, weights, curriculum, keep, fails, staleness, groups, epochs, paces):
        def score(group):
            if fails and group["group"][0] % 7 == 5:
                raise ValueError("no reward")
            return by_length(group)

        def open_stream(paces, policy="tail", state=None):
            prompts = PROMPTS
            if weights:
                prompts = tr.Prompts.mix(
                    {"a": PROMPTS[:5], "b": PROMPTS[5:]}, dict(zip("ab", weights, strict=True))
                )
            each = rollout(paces, max_staleness=staleness, policy=policy)
            if state:
                each.load_state_dict(json.loads(state))
            return each, each.stream(
                prompts,
                groups=groups,
                epochs=epochs,
                score=score,
                keep=keep,
                max_failed=0.5,
                curriculum=curriculum(),
                sampling=lambda row: tr.Sampling(max_new_tokens=20 + row["row"]),
            )

        self.open_stream = open_stream
        self.reference, self.expected = open_stream([1])
        self.rollout, self.stream = open_stream(paces)

    @rule(count=st.integers(1, 3), parts=st.booleans())
    def take(self, count, parts):
        for _ in range(count):
            expected = next(self.expected, None)
            if parts and (step := next(self.stream.in_parts(groups=1), None)):
                assert sorted(id for part in step for id in part.ids) == sorted(expected.ids)
                batch = step.batch
            else:
                batch = next(self.stream, None)
            assert batch is expected is None or batch.drop("engine").equals(expected.drop("engine"))
            assert self.counts(self.rollout) == self.counts(self.reference)

    @rule(paces=paces, policy=st.sampled_from(["tail", "least-in-flight", "contiguous"]))
    def restart(self, paces, policy):
        state = json.dumps(self.rollout.state_dict())
        self.rollout.close()
        self.rollout, self.stream = self.open_stream(paces, policy, state)

    @staticmethod
    def counts(rollout):
        state = rollout.state_dict()["stream"]
        return state | {"counts": state["counts"] | {"discarded": None}}

    def teardown(self):
        if hasattr(self, "rollout"):
            self.rollout.close()
            self.reference.close()


TestStreams = Streams.TestCase
TestStreams.settings = settings(max_examples=25, stateful_step_count=6)


class Recorder(tr.Curriculum):
    def __init__(self):
        super().__init__()
        self.seen, self.asked = [], {}

    def observe(self, group):
        self.seen.append(int(group["group"][0]))

    def wants(self, row):
        self.asked[row["prompt_index"]] = len(self.seen)
        return row["row"] % 3 > 0


@settings(max_examples=12)
@given(st.sampled_from([(0, None), (1, None), (3, None), (0, tr.rewards_differ)]), st.integers(1, 5))
def test_for_batch_s_it_has_seen_exactly_the_batches_before_s_minus_k(options, groups):
    (staleness, keep), curriculum = options, Recorder()
    prompts = [{"prompt_ids": [row], "row": row} for row in range(90)]
    ends = []  # the groups that were scored up to each batch's last
    with rollout([1, 5], max_staleness=staleness) as each:
        for number, batch in enumerate(
            each.stream(prompts, groups=groups, score=by_length, keep=keep, curriculum=curriculum)
        ):
            seen = ends[number - staleness - 1] if number > staleness else 0
            assert {curriculum.asked[row] for row in batch["row"]} == {seen}
            ends.append(int(batch["group"][-1]) + 1)
        counts = [each.metrics[f"prompts/{state}"] for state in ("delivered", "filtered", "rested")]
    assert curriculum.seen == list(range(60)) and counts[2] == 30 and sum(counts) == 90


@pytest.mark.parametrize("keep", [None, tr.rewards_differ])
def test_a_solved_prompt_rests_and_comes_back_even_if_keep_drops_it(keep):
    with rollout() as each:
        options = {"groups": 1, "epochs": 5, "shuffle": False, "score": even_rows_are_solved, "keep": keep}
        rows = list(
            itertools.chain(*rows_of(each.stream(PROMPTS, curriculum=tr.Curriculum(rest=2), **options)))
        )
        assert each.metrics["prompts/rested"] == 12
        assert each.metrics["prompts/filtered"] == (8 if keep else 0)
    every, odd = list(range(8)), [1, 3, 5, 7]
    assert rows == (odd * 5 if keep else every + odd + odd + every + odd)


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("restart_in", [None, 0, 1, 2])
def test_a_stream_for_each_epoch_rests_prompts_as_one_stream_does(mixed, restart_in):
    prompts = tr.Prompts.mix({"a": PROMPTS[:4], "b": PROMPTS[4:]}) if mixed else PROMPTS
    options = {"groups": 2, "shuffle": False, "score": even_rows_are_solved}
    curriculum, epochs = tr.Curriculum(rest=2), []
    with rollout() as each:
        for epoch in range(5):
            stream = each.stream(prompts, curriculum=curriculum, **options)
            rows = rows_of([next(stream)])
            if epoch == restart_in:
                each.load_state_dict(json.loads(json.dumps(each.state_dict())))
                stream = each.stream(prompts, curriculum=(curriculum := tr.Curriculum(rest=2)), **options)
            epochs.append(sorted(itertools.chain(*rows, *rows_of(stream))))
    every, odd = list(range(8)), [1, 3, 5, 7]
    assert epochs == [every, odd, odd, every, odd]


def test_a_subclass_need_not_call_init_and_is_warned_if_it_saves_nothing(caplog):
    class Levels(tr.Curriculum):
        def __init__(self):
            self.level = 0

        def observe(self, group):
            self.level += 1

        def wants(self, row):
            return row["row"] <= 2 * self.level + 1

    with rollout() as each:
        assert rows_of(each.stream(PROMPTS, groups=2, shuffle=False, curriculum=Levels()))[-1] == [6, 7]
    assert "Levels has its own `observe` but no `state_dict`" in caplog.text


def test_the_state_of_another_kind_of_curriculum_is_refused():
    with rollout() as each:
        next(each.stream(PROMPTS, groups=2, score=by_length, curriculum=Moody()))
        each.load_state_dict(each.state_dict())
        with pytest.raises(tr.FormatError, match="another kind of curriculum"):
            each.stream(PROMPTS, groups=2, score=by_length, curriculum=tr.Curriculum())


def test_a_stored_state_goes_on_as_it_did():
    stored = json.loads(STORED.read_text())
    prompts = tr.Prompts.mix({"a": PROMPTS[:5], "b": PROMPTS[5:]}, {"a": 0.4, "b": 0.6})
    with rollout(max_staleness=1) as each:
        each.load_state_dict(stored["state"])
        with pytest.raises(tr.InputError, match="saved with a curriculum"):
            each.stream(prompts, groups=3)
        stream = each.stream(
            prompts, groups=3, epochs=3, score=even_rows_are_solved, curriculum=tr.Curriculum()
        )
        assert rows_of(stream) == stored["rows"]


def test_a_curriculum_can_join_a_resumed_stream():
    options = {"groups": 4, "epochs": 2, "shuffle": False, "score": even_rows_are_solved}
    with rollout() as each:
        next(each.stream(PROMPTS, **options))
        each.load_state_dict(each.state_dict())
        assert rows_of(each.stream(PROMPTS, curriculum=tr.Curriculum(), **options)) == [
            [4, 5, 6, 7],
            [0, 1, 2, 3],
            [5, 7],
        ]


def test_a_reward_that_float32_rounds_down_still_counts_as_solved():
    with rollout() as each:
        curriculum = tr.Curriculum(solved=0.7)
        stream = each.stream(PROMPTS, groups=8, epochs=2, score=lambda _: [0.7, 0.7], curriculum=curriculum)
        assert len(list(stream)) == 1


@pytest.mark.parametrize("method", ["observe", "wants"])
@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_after_a_curriculums_fault_the_stream_can_be_asked_again(method, fault):
    def batches(curriculum, **options):
        return each.stream(PROMPTS, groups=3, epochs=3, score=by_length, curriculum=curriculum, **options)

    def faulty(given):
        if next(calls) == 1:
            if fault == "raises":
                raise KeyError("level")
            released.wait()
        return getattr(Moody, method)(curriculum, given)

    with rollout() as each:
        expected = rows_of(batches(Moody()))
    curriculum, calls, released = Moody(), itertools.count(), threading.Event()
    setattr(curriculum, method, faulty)
    with rollout() as each:
        stream = batches(curriculum, timeout=0.5 if fault == "hangs" else None)
        with pytest.raises((tr.RolloutError, tr.DeadlineError), match=r"level|batch 0"):
            next(stream)
        released.set()
        rows = []
        while len(rows) < len(expected):
            try:
                rows.append(next(stream)["row"][::2])
            except tr.DeadlineError:  # on a loaded machine
                continue
    assert rows == expected


def test_closing_ends_a_wait_for_a_stuck_curriculum():
    class Stuck(Moody):
        def wants(self, row):
            stream.close()
            released.wait()

    released = threading.Event()
    with rollout() as each:
        stream = each.stream(PROMPTS, groups=1, curriculum=Stuck())
        with pytest.raises(tr.RolloutError, match="closed"):
            next(stream)
    released.set()


class Plain:
    def __init__(self, answer=True):
        self.answer = answer

    def observe(self, group):
        pass

    def wants(self, row):
        return self.answer


class NotJSON(Moody):
    def state_dict(self):
        return {1: 2}


class NotDict(Moody):
    def state_dict(self):
        return [1]


class Async(Plain):
    async def wants(self, row):
        return False


@pytest.mark.parametrize(
    ("curriculum", "message"),
    [
        (tr.Curriculum, "an object with `observe` and `wants`"),
        (tr.Curriculum(), "needs a `reward`"),
        (Plain(None), "True or False"),
        (Plain(False), "wanted none of the last 10,000"),
        (Plain(), "needs `state_dict`"),
        (NotJSON(), "plain JSON"),
        (NotDict(), "must return a dict"),
        (Async(), "not async"),
    ],
)
def test_a_bad_curriculum_is_named(curriculum, message):
    with rollout() as each, pytest.raises(tr.TailraceError, match=message):
        next(each.stream(PROMPTS, groups=2, epochs=None, curriculum=curriculum))
        each.state_dict()
