import json
import pickle
from collections import Counter, UserList
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import Scripted

import tailrace as tr
from tailrace.rollout.mixtures import open_source
from tailrace.rollout.order import Order

MATH = [{"prompt_ids": [100 + row], "answer": row, "source": "a contest"} for row in range(7)]
CODE = [{"prompt_ids": [200 + row], "tests": ["assert f()"]} for row in range(3)]


def rollout(**options):
    return tr.Rollout([tr.engines.Simulated(lambda _, seed: 20 + seed % 30)], **{"n": 2, **options})


def mixture(**weights):
    return tr.Prompts.mix({"math": MATH, "code": CODE}, weights or None)


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.integers(1, 6), st.sampled_from([0.1, 0.3, 1 / 3, 0.7, 1, 2, 5])), min_size=1, max_size=5
    ),
    st.integers(1, 2),
)
def test_the_order_is_that_of_the_draws_times_and_ends_with_the_last_source(sources, epochs):
    rows = {str(name): [[1]] * size for name, (size, _) in enumerate(sources)}
    mix = tr.Prompts.mix(rows, {str(name): weight for name, (_, weight) in enumerate(sources)})
    order = Order(open_source(mix, context=None, vocabulary=None), None, epochs, {})
    draws = sorted(
        ((2 * draw + 1) / Fraction(str(float(weight))), name, draw)
        for name, (_, weight) in enumerate(sources)
        for draw in range(order.length)
    )[: order.length]
    visits = [order.at(position) for position in range(order.length)]
    assert [(*mix.locate(row), epoch) for row, epoch in visits] == [
        (str(name), draw % sources[name][0], draw // sources[name][0]) for _, name, draw in draws
    ]
    seen = Counter(row for row, _ in visits)
    assert min(seen[row] for row in range(len(mix))) == epochs == seen[visits[-1].row]


def test_each_batch_has_its_shares_and_each_source_its_own_epochs():
    with rollout() as each:
        stream = each.stream(mixture(math=0.7, code=0.3), groups=10, epochs=None)
        batches = [next(stream) for _ in range(3)]
    orders = set()
    for batch in batches:
        assert Counter(batch["source"]) == {"math": 14, "code": 6}
        orders.add(order := tuple(batch["prompt_ids"].values[::2].tolist()))
        assert sorted(order) == [*range(100, 107), *range(200, 203)]
    assert len(orders) == 3


@pytest.mark.parametrize(
    ("weights", "counts"),
    [
        ({}, {"math": 7, "code": 3}),
        ({"math": 1, "code": 2}, {"math": 7, "code": 13}),
        ({"math": 0, "code": 2}, {"code": 3}),
    ],
)
def test_an_epoch_ends_once_every_source_has_had_one(weights, counts):
    with rollout(n=1) as each:
        assert Counter(tr.Batch.concat(each.stream(mixture(**weights), groups=1))["source"]) == counts


def test_rows_have_every_sources_columns_and_their_own_source_moves_aside():
    mix = pickle.loads(pickle.dumps(mixture(math=1, code=9)))
    assert len(mix) == 10 and mix[-1] == {**CODE[-1], "source": "code"} == list(mix)[-1]
    with rollout(n=1) as each:
        batch = each.generate(mix)
    assert batch["source"] == ["math"] * 7 + ["code"] * 3
    assert batch["prompt_source"] == ["a contest"] * 7 + [None] * 3
    assert batch["answer"] == [*range(7), None, None, None]


def test_metrics_are_given_by_source():
    def score(group):
        return [1.0, 0.0] if group["source"][0] == "math" else [0.25, 0.25]

    with rollout() as each:
        batch = next(each.stream(mixture(math=3, code=1), groups=4, score=score))
        metrics = each.metrics
    code = [row for row, name in enumerate(batch["source"]) if name == "code"]
    assert metrics["source/code/length/mean"] == batch["response_ids"].lengths[code].sum() / 2
    for key, values in {"groups": (3, 1), "reward/mean": (0.5, 0.25), "reward/equal_groups": (0, 1)}.items():
        assert (metrics[f"source/math/{key}"], metrics[f"source/code/{key}"]) == values


def test_a_state_refuses_other_weights_and_other_answers():
    with rollout() as first:
        next(first.stream(mixture(math=1, code=1), groups=2))
        state = json.loads(json.dumps(first.state_dict()))
    edited = tr.Prompts.mix(
        {"math": [{**row, "answer": 0} for row in MATH], "code": CODE}, {"math": 1, "code": 1}
    )
    with rollout() as again:
        again.load_state_dict(state)
        with pytest.raises(tr.InputError, match="weights have changed"):
            again.stream(mixture(math=1, code=2), groups=2)
        with pytest.raises(tr.InputError, match="their answers"):
            again.stream(edited, groups=2)


def test_a_bad_row_is_named_with_its_source():
    with rollout() as each, pytest.raises(tr.InputError, match="source 'b': prompt 1 is empty"):
        each.generate(tr.Prompts.mix({"a": [[1]], "b": [[2], []]}))


def test_an_unreadable_first_row_fails_only_its_own_group():
    class Unreadable(UserList):
        def __getitem__(self, row):
            return self.data[row] if row else 1 / 0

    with rollout(n=1) as each:
        batch = next(each.stream(tr.Prompts.mix({"math": MATH, "code": Unreadable(CODE)}), groups=9))
        assert len(batch) == 9 and ["ZeroDivisionError" in why for why in each.failures.values()] == [True]


def test_a_slice_of_a_mixture_and_the_class_sampling_are_refused():
    with pytest.raises(tr.InputError, match="slice its sources"):
        mixture()[:2]
    with pytest.raises(tr.InputError, match="must be a Sampling"):
        rollout(sampling=tr.Sampling)


def test_files_and_an_agents_messages_pass_through_a_mixture(tiny_model):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    sets = {name: tr.read_prompts([{"question": name}], tokenizer=tokenizer) for name in ("one", "two")}

    async def agent(episode, row):
        await episode.sample(episode.prompt_ids)
        return {"reward": 0, "asked": episode.messages[-1]["content"], "from": row["source"]}

    with tr.Rollout([Scripted()], tokenizer=tokenizer, agent=agent) as each:
        batch = each.generate(tr.Prompts.mix(sets))
    assert batch["asked"] == batch["from"] == batch["source"] == ["one", "two"]


@pytest.mark.parametrize(
    ("sources", "weights", "message"),
    [
        ([MATH], None, "a dict of one or more"),
        ({"a": "a.jsonl"}, None, "source 'a' must come from read_prompts"),
        ({"a": []}, None, "'a' has no prompts"),
        ({1: MATH}, None, "name must be text"),
        ({"a": MATH, "b": CODE}, {"a": 1, "c": 1}, "a number for each of 'a', 'b'"),
        ({"a": MATH}, {"a": -1}, "weight of 'a'"),
        ({"a": MATH}, {"a": float("nan")}, "weight of 'a'"),
        ({"a": MATH}, {"a": 0}, "above 0"),
    ],
)
def test_a_bad_mixture_is_refused(sources, weights, message):
    with pytest.raises(tr.InputError, match=message):
        tr.Prompts.mix(sources, weights)


@pytest.mark.parametrize("where", ["rollout", "generate", "stream", "agent"])
def test_sampling_may_be_a_function_of_the_row(where):
    def sampling(row):
        return tr.Sampling(max_new_tokens=row["budget"], temperature=0.5) if row["budget"] else None

    async def agent(episode, row):
        await episode.sample(episode.prompt_ids)

    prompts = [{"prompt_ids": [row], "budget": budget} for row, budget in enumerate([3, 300, None])]
    engine = Scripted(length=lambda request: 400)
    options = {"rollout": {"sampling": sampling}, "agent": {"sampling": sampling, "agent": agent}}.get(
        where, {}
    )
    with tr.Rollout([engine], **options) as each:
        if where == "stream":
            batch = next(each.stream(prompts, groups=3, shuffle=False, sampling=sampling))
        else:
            batch = each.generate(prompts, sampling=sampling if where == "generate" else None)
    assert batch["response_ids"].lengths.tolist() == [3, 300, 256]
    assert {one.tokens[0]: one.sampling.temperature for one in engine.requests} == {0: 0.5, 1: 0.5, 2: 1}


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: 64, "must be a Sampling"),
        (lambda: tr.Sampling(stop=["x"]), "tokenizer"),
        (lambda: tr.Sampling(temperature=0.5), "logprobs would be raw"),
    ],
)
def test_a_rows_bad_sampling_fails_its_group_alone(answer, message):
    def sampling(row):
        return answer() if row["answer"] == 2 else None

    with tr.Rollout([Scripted(logprobs="raw")]) as each:
        batch = next(each.stream(MATH, groups=4, shuffle=False, sampling=sampling))
        assert batch["answer"] == [0, 1, 3, 4] and message in each.failures[2]
