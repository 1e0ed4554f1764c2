"""`system`, `prompt_format`, `template_kwargs`, `prefill` and `transform`; pickling; and what an episode sees."""

import gzip
import json
import pickle
import subprocess
import sys

import chatty
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tailrace as tr

TOKENIZER = chatty.tokenizer(chatty.TEMPLATE + "{{ mood }}")
OPTIONS = {
    "system": "Be very brief, and exact.",
    "prompt_format": "Q: {text}?",
    "template_kwargs": {"mood": "Calm. "},
    "prefill": "<think>So",
    "transform": lambda row: {"text": row["words"].lower()},
}
CHAT = [{"role": "system", "content": "Own."}, {"role": "user", "content": "hi"}]
TOOL = {"type": "function", "function": {"name": "look"}}


def seen(row, **options):
    return TOKENIZER.decode(tr.read_prompts([row], tokenizer=TOKENIZER, **options)[0]["prompt_ids"])


def chatml(system, user, ending=""):
    turns = f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{user}<|im_end|>\n"
    return f"{turns}<|im_start|>assistant\n{ending}"


def test_all_options_together_also_when_cut():
    assert seen({"words": "WHY"}, **OPTIONS) == chatml(OPTIONS["system"], "Q: why?", "Calm. <think>So")
    limit = len(tr.read_prompts([{"words": "WHY"}], tokenizer=TOKENIZER, **OPTIONS)[0]["prompt_ids"])
    cut = OPTIONS | {"too_long": "cut", "max_prompt_tokens": limit}
    assert seen({"words": "WHY" * 99}, **cut) == chatml(OPTIONS["system"], "Q: why?", "Calm. <think>So")
    cut |= {"chat": False, "max_prompt_tokens": 36}
    assert seen({"words": "WHY" * 99}, **cut) == f"{OPTIONS['system']}\n\nQ: hy?<think>So"
    with pytest.raises(tr.InputError, match="alone fill"):
        seen({"words": "WHY"}, **cut | {"max_prompt_tokens": 20})


def test_a_chat_keeps_its_own_messages():
    assert seen({"prompt": CHAT}, system="Mine.") == chatml("Mine.\n\nOwn.", "hi")
    assert seen({"prompt": CHAT}, system="O") == chatml("O\n\nOwn.", "hi")
    assert seen({"prompt": CHAT}, system="Own.") == chatml("Own.", "hi")
    assert seen({"prompt": json.dumps(CHAT)}, prompt_format="{prompt} there") == chatml("Own.", "hi there")


ROW = {
    "Long Name": "a {n}",
    "n": 7,
    "none": None,
    "x": {"y": ["p", "q"]},
    "x.z": "dot",
    "choices": ["u", "v"],
}


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("{Long Name}|{long_name}|{ n }|{none}|", "a {n}|a {n}|7||"),
        ("{x.y[1]} {x[y][0]} {x.y.-1} {x.z} {none.y}", "q p q dot "),
        ("{x.y} {x} {choices}", 'p\nq {"y": ["p", "q"]} A. u\nB. v'),
        (r"{n} \boxed{} \boxed{{}} \boxed{{n}} \boxed{{{n}}}", r"7 \boxed{} \boxed{} \boxed{n} \boxed{7}"),
        (
            r"{n} \boxed{\frac{a}{b}} \boxed{your answer} e^{k}",
            r"7 \boxed{\frac{a}{b}} \boxed{your answer} e^{k}",
        ),
        ('{n} {"a": {"b": 1}} {{"a": {{"b": {n}}}}} } {', '7 {"a": {"b": 1}} {"a": {"b": 7}} } {'),
        ("{n} {__import__('os').sep} {6*7}", "7 {__import__('os').sep} {6*7}"),
    ],
)
def test_a_format_names_columns_and_evaluates_nothing(format, text):
    assert seen(ROW, prompt_format=format, chat=False) == text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt_format": "{n} {missing}"}, r"\{missing\}, but the columns are \['Long Name'"),
        ({"prompt_format": "{n!r}"}, r"\{n!r\}, but the columns"),
        ({"prompt_format": "{n:>99}"}, "but the columns"),
        ({"prompt_format": "{n.__class__}"}, "index 0.*'__class__' of 'n'"),
        ({"prompt_format": "{x.y[2]}"}, "'2' of 'x'"),
        ({"prompt_format": "{{n}}"}, "names none of the columns"),
        ({"prompt_format": r"{x} \boxed{n}"}, "after a LaTeX command"),
        ({"prompt_format": "Solve {none}"}, r"nothing in \['none'\]"),
        ({"prompt_format": 1}, "prompt_format must be text"),
        ({"system": ["a"]}, "system must be text"),
        ({"prefill": 1}, "prefill must be text"),
        ({"template_kwargs": "a"}, "template_kwargs must be a dict"),
        ({"template_kwargs": {"tokenize": True}}, "cannot set 'tokenize'"),
        ({"transform": "a"}, "transform must be a function"),
        ({"transform": lambda row: None}, "index 0.*must return the row"),
        ({"transform": lambda row: row["b"]}, "index 0.*transform failed: KeyError: 'b'"),
        ({"transform": lambda row: {"prompt": [3]}, "system": "a"}, "token ids, which take no system"),
    ],
)
def test_a_bad_option_names_its_cause(options, message):
    with pytest.raises(tr.InputError, match=message):
        seen(ROW, **options)


def test_a_transform_gets_its_own_copy_of_each_row_when_it_is_read(tmp_path):
    def transform(row):
        asked.append(row["a"])
        row.setdefault("x", []).append(1)
        return row | {"prompt" if row["a"] == "1" else "question": row["a"]}

    asked = []
    (tmp_path / "p.csv").write_text("a;b\n1;x\n2;y\n3;z\n")
    prompts = tr.read_prompts(tmp_path / "p.csv", transform=transform)
    assert (prompts[1], "3" in asked) == ({"a": "2", "b": "y", "x": [1], "question": "2"}, False)
    prompts = tr.read_prompts([{"a": "1", "x": []}], transform=transform)
    assert prompts[0] == prompts[0] == {"a": "1", "x": [1], "prompt": "1"}


def test_the_fingerprint_covers_each_option():
    def fingerprint(row={"words": "A", "prompt": "b", "text": "c"}, **options):  # noqa: B006
        return tr.read_prompts([row], tokenizer=TOKENIZER, **options).fingerprint

    changes = [
        {},
        {"system": "a"},
        {"prompt_format": "{text}"},
        {"template_kwargs": {"mood": 1}},
        {"prefill": "a"},
    ]
    changes += [{"transform": lambda row: {"text": row["words"]}}]
    ways = [fingerprint(), *(fingerprint(**OPTIONS | change) for change in changes)]
    ways += [fingerprint({"a": "a", "b": text}, prompt_format="{a}{b}") for text in "xy"]
    assert len(set(ways)) == len(ways)
    assert fingerprint(system="", prefill="", template_kwargs={}) == ways[0]


ROWS = [{"words": f"ROW {row}"} for row in range(5)]


@pytest.mark.parametrize("kind", ["list", "gzip", "parquet", "dataset"])
def test_prompts_pickle(tmp_path, kind):
    (tmp_path / "gzip").write_bytes(gzip.compress(json.dumps(ROWS).encode()))
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "parquet")
    source = {"list": ROWS}.get(kind, tmp_path / kind)
    source = pytest.importorskip("datasets").Dataset.from_list(ROWS) if kind == "dataset" else source
    prompts = tr.read_prompts(source, tokenizer=TOKENIZER, **OPTIONS)[1:]
    rows, copy = list(prompts), pickle.loads(pickle.dumps(prompts))
    assert (list(copy), copy.fingerprint, len(rows)) == (rows, prompts.fingerprint, 4)


def test_another_process_reads_a_pickle_with_a_lambda(tmp_path):
    (tmp_path / "p.json").write_text(json.dumps(ROWS))
    prompts = tr.read_prompts(
        tmp_path / "p.json", transform=lambda row: {"prompt": row["words"], "set": {"a", "b"}}
    )
    (tmp_path / "p.json").unlink()
    script = "import pickle, sys; p = pickle.load(sys.stdin.buffer); print(p[3]['prompt'], p.fingerprint)"
    done = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(prompts), capture_output=True, check=True
    )
    assert done.stdout.decode().strip() == f"ROW 3 {prompts.fingerprint}"


class Says(tr.engines.Simulated):
    """Gives the same answer at every turn."""

    def __init__(self):
        super().__init__(lambda *_: 1)
        self.inputs = []

    async def generate(self, request):
        self.inputs.append(list(request.tokens))
        tokens = chatty.says(TOKENIZER, " yes</think>Done")
        yield tr.engines.Result(tokens=tokens, logprobs=[0.0] * len(tokens), finish_reason="stop")


def episode_of(row, agent, **options):
    prompts, engine = tr.read_prompts([row], tokenizer=TOKENIZER, **options), Says()
    with tr.Rollout([engine], n=1, tokenizer=TOKENIZER, agent=agent) as rollout:
        return prompts[0]["prompt_ids"], engine.inputs, rollout.generate(prompts, timeout=200)


@pytest.mark.parametrize(
    ("row", "options", "system"),
    [
        ({"words": "WHY"}, OPTIONS, OPTIONS["system"]),
        ({"words": "WHY" * 99}, OPTIONS | {"too_long": "cut", "max_prompt_tokens": 80}, OPTIONS["system"]),
        (
            {"prompt": "<think>?", "system": "Own.", "tools": [TOOL], "chat_template_kwargs": {"mood": 1}},
            {},
            "Own.",
        ),
        ({"prompt": chatml("Own.", "hi")}, {"prefill": "So"}, chatml("Own.", "hi")),
    ],
)
def test_an_episodes_first_turn_is_the_prompt_and_alone_has_the_prefill(row, options, system):
    if "tools" in row:
        pytest.importorskip("transformers", "5.15")  # which parses tool calls

    async def agent(episode, row):
        reply = await episode.chat(episode.messages)
        await episode.chat([*episode.messages, reply, {"role": "user", "content": "More"}])
        return {
            "reward": 1,
            "system": episode.messages[0]["content"],
            "reasoning": reply.get("reasoning_content"),
        }

    prompt_ids, (first, second), batch = episode_of(row, agent, **options)
    assert first == prompt_ids == batch["prompt_ids"].tolist()[0]
    assert (batch["system"][0], batch["reasoning"][0]) == (system, "So yes" if "words" in row else None)
    assert "So" not in TOKENIZER.decode(second).partition("More")[2]
    assert second[: len(first)] == first or "words" in row  # this template drops an earlier turn's reasoning


def test_an_agent_that_changes_the_prompt_keeps_its_settings():
    async def agent(episode, row):
        await episode.chat([episode.messages[0], {"role": "user", "content": "Other"}])
        return 1

    _, (first,), _ = episode_of({"words": "WHY"}, agent, **OPTIONS)
    assert TOKENIZER.decode(first) == chatml(OPTIONS["system"], "Other", "Calm. <think>So")
