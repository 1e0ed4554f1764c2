"""Stop strings, decoded text, and what else a request carries."""

import asyncio
import time

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import Scripted
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

import tailrace as tr
from tailrace.engines import Engine, Result, Specs
from tailrace.rollout import accounts

PIECES = ["<", "</", "a", "a>", ">b", "b", "/a", "<0xC3>", "<0xA9>", "<end>"]  # the two bytes are an é
CORE = Tokenizer(models.WordLevel({piece: index for index, piece in enumerate(PIECES)}, unk_token="b"))
CORE.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
TOKENIZER = PreTrainedTokenizerFast(tokenizer_object=CORE, eos_token="<end>")
TEXTS = st.lists(st.sampled_from([[0], [1], [2], [3], [4], [5], [6], [7, 8], [9]]), min_size=1, max_size=14)


class Replay(Engine):
    """Sends its tokens `size` at a time, and if `seams`, breaks off after each result."""

    def __init__(self, tokens, size, seams):
        self.tokens, self.size, self.seams, self.cancelled = tokens, size, seams, []

    async def generate(self, request):
        for at in range(request.offset, len(self.tokens), self.size):
            part, last = self.tokens[at : at + self.size], at + self.size >= len(self.tokens)
            reason = "length" if last else "abort" if self.seams else None
            yield Result(tokens=part, logprobs=[-1.0] * len(part), finish_reason=reason)

    async def cancel(self, request_id):
        self.cancelled.append(request_id)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    TEXTS,
    st.lists(st.sampled_from(["</a>", "ab", "é", "aé", "<end>", "b<"]), min_size=1, max_size=2),
    st.integers(1, 6),
    st.booleans(),
)
def test_a_turn_ends_at_the_token_that_completes_a_stop_string(letters, stops, size, seams):
    tokens = [token for letter in letters for token in letter]
    ends = [end for end in range(len(tokens) + 1) if any(s in TOKENIZER.decode(tokens[:end]) for s in stops)]
    expected = tokens[: ends[0]] if ends else tokens
    engine = Replay(tokens, size, seams)
    with tr.Rollout([engine], tokenizer=TOKENIZER, sampling=tr.Sampling(stop=stops)) as rollout:
        batch = rollout.generate([[1, 2]])  # "</a", which must not count towards "</a>"
    assert batch["response_ids"].tolist() == [expected] and len(batch["logprobs"][0]) == len(expected)
    assert list(batch["finish_reason"]) == ["stop" if ends else "length"]
    assert list(batch["response"]) == [TOKENIZER.decode(expected, skip_special_tokens=True)]
    assert engine.cancelled or len(expected) > len(tokens) - size


@pytest.mark.slow
def test_stop_strings_on_a_real_engine_that_drafts(tiny_model):
    engine, tokenizer = tr.engines.Local(tiny_model, dtype="float64", drafts=4, threads=1), tiny.tokenizer()
    with tr.Rollout([engine], tokenizer=tokenizer) as rollout:
        options = {"max_new_tokens": 60, "ignore_eos": True}
        free = rollout.generate([[5, 6]], seed=0, sampling=tr.Sampling(**options))["response_ids"].tolist()[0]
        for end in range(20, 26):  # the first run is the draft, so the string ends at each place in one
            stop = tokenizer.decode(free[end - 4 : end])
            batch = rollout.generate([[5, 6]], seed=0, sampling=tr.Sampling(stop=stop, **options))
            assert batch["response_ids"].tolist() == [free[:end]] and rollout.metrics["tokens_per_step"] > 2


def test_bad_stop_strings_and_tokenizers():
    for stop in [""], [3], None:
        with pytest.raises(tr.InputError, match="stop must be"):
            tr.Sampling(stop=stop)
    with pytest.raises(tr.InputError, match="give the Rollout a `tokenizer`"):
        tr.Rollout([Scripted()], sampling=tr.Sampling(stop=["a"]))
    with pytest.raises(tr.InputError, match="tokenizer must be"):
        tr.Rollout([Scripted()], tokenizer="a/name")


def test_raw_logprobs_at_another_temperature_warn_once(caplog):
    with tr.Rollout([Scripted(logprobs="raw")]) as rollout:
        rollout.generate([[1]])
        assert not caplog.text
        for _ in range(2):
            rollout.generate([[1]], sampling=tr.Sampling(temperature=0.7))
    assert caplog.text.count("--logprobs-mode processed_logprobs") == 1


def test_engines_may_hold_more_tokens_back_as_the_load_grows():
    engine = Scripted(length=lambda _: 1, max_sequences=2048)
    with tr.Rollout([engine]) as rollout:
        for n, interval in (8, 1), (256, 8), (2048, 32):
            rollout.generate([[1]], n=n)
            assert {request.interval for request in engine.requests[-n:]} == {interval}


def test_a_continued_request_holds_one_object_for_each_token_id():
    engine, seen = Replay([70_000] * 4, 3, seams=True), []
    engine.generate = lambda request, real=engine.generate: seen.append(request) or real(request)
    with tr.Rollout([engine]) as rollout:
        rollout.generate([[1]])
    assert seen[1].tokens == (1, 70_000, 70_000, 70_000) and len(set(map(id, seen[1].tokens))) == 2


def test_a_saturated_driver_warns_once(monkeypatch, caplog):
    class Slow(Engine):
        async def start(self, **_):
            return Specs()

        async def generate(self, request):
            await asyncio.sleep(0.5) if request.tokens[0] else time.sleep(0.5)
            yield Result(tokens=[1], logprobs=[0.0], finish_reason="stop")

    monkeypatch.setattr(accounts, "SATURATED_SECONDS", 0.1)
    monkeypatch.setattr(accounts, "SATURATED", 0.5)
    with tr.Rollout([Slow()]) as rollout:
        busy = [(rollout.generate([[token]]), rollout.metrics["driver_busy"])[1] for token in (1, 0, 0)]
    assert busy[0] < 0.5 < busy[1] and caplog.text.count("the driver was busy") == 1
