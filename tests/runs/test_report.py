import json
import math
import os
import re
import shutil
import subprocess
import sys
from html import unescape

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import Scripted

import tailrace as tr
from tailrace.runs import Run, RunReader
from tailrace.runs.report import text, timeline, write_report
from tailrace.runs.report.history import History

HOSTILE = (
    "\n</pre></title></style></svg>\"'><script>window.ran = 1</script><img src=x onerror='window.ran = 1'>"
    "<hostile>{{ 7 * 7 }} &lt; <!--"
)
PROBE = """<script>
addEventListener("load", () => {
  const all = selector => [...document.querySelectorAll(selector)];
  document.querySelectorAll("details").forEach(one => one.open = true);
  document.documentElement.dataset.found = JSON.stringify(%s);
});
</script>"""


@pytest.fixture
def chromium(tmp_path):
    """Evaluates an expression on a page. The page's own policy would stop that, and hide any other script."""
    program = shutil.which("chromium")
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")

    def evaluate(page, expression, *more):
        copy = tmp_path / "probed.html"
        html, replaced = re.subn(
            "<meta http-equiv.*>", lambda _: PROBE % expression, page.read_text(), count=1
        )
        assert replaced
        copy.write_text(html)
        flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
        flags += " --disable-component-update --disable-sync --dump-dom" + " --no-sandbox" * (
            os.geteuid() == 0
        )
        command = [program, *flags.split(), *more, f"--user-data-dir={tmp_path / 'profile'}", copy.as_uri()]
        dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
        return json.loads(unescape(re.search('data-found="([^"]*)"', dom)[1]))

    return evaluate


def words(page, section=None):
    html = page.read_text().partition("</style>")[2]
    if section:
        html = re.search(f'id="{section}">(.*?)<(section|/body)', html, re.DOTALL)[1]
    return " ".join(unescape(re.sub("<[^>]*>", " ", html)).split())


def history_of(folder):
    history = History()
    for entry in RunReader(folder).entries():
        history.add(entry, groups=1)
    return history


@pytest.fixture
def hostile(tmp_path, rows, decoder):
    folder = tmp_path / "<hostile>"
    with Run(folder, settings={"model": HOSTILE, HOSTILE: [HOSTILE]}) as run:
        prompts = [[{"role": HOSTILE, "content": HOSTILE}]] * 2
        columns = {"prompt": prompts, HOSTILE: [HOSTILE, "x" * 999], "finish_reason": [HOSTILE, "stop"]}
        tokenizer = decoder({3: HOSTILE, 1: "\x00\x1b\u202e" + "y" * 99_999})
        run.add(rows(0, **columns), metrics={HOSTILE: 1}, failures={1: HOSTILE}, tokenizer=tokenizer)
    return folder


FOUND = """{ran: window.ran ?? 0, elements: all("hostile, img, script").length,
    responses: all(".response").map(one => one.textContent), title: document.title,
    fetched: performance.getEntriesByType("resource").length,
    overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth}"""


def test_hostile_text_stays_text(hostile, chromium):
    page = write_report(hostile)
    found = chromium(page, FOUND, "--window-size=500,900")
    assert (found["ran"], found["elements"]) == (0, 1)  # the probe
    assert (found["fetched"], found["overflow"]) == (0, 0)
    assert found["title"].startswith("<hostile>")
    assert found["responses"][0] == HOSTILE
    assert re.fullmatch(r"\\x00\\x1b\\u202ey+ \[… 98,002 characters left out …] y+", found["responses"][1])
    assert "default-src 'none'" in page.read_text()


def test_the_probe_would_notice_markup(hostile, chromium, monkeypatch):
    unescaped = text.environment().overlay(autoescape=False)
    monkeypatch.setattr("tailrace.runs.report.environment", lambda: unescaped)
    found = chromium(write_report(hostile), FOUND)
    assert found["ran"] == 1
    assert found["elements"] > 1


@pytest.mark.parametrize(("scheme", "is_dark"), [(0, True), (1, False)])
def test_idle_time_is_drawn_where_it_was(tmp_path, rows, chromium, scheme, is_dark):
    with Run(tmp_path / "run") as run:
        run.add(rows(0), metrics={"time": 5}, loads=[(0, 0, 4), (0, 1, 4), (2.5, 1, 0)])
        run.add(rows(1), metrics={"time": 10}, loads=[(5, 1, 2), (10, 0, 0), (10, 1, 0)])
    expression = """(() => {
        const box = all(".lane")[1].getBoundingClientRect();
        const at = (lane, x, y) => document.elementFromPoint(box.x + x * box.width,
            lane.getBoundingClientRect().y + y * box.height).getAttribute("class");
        return {
          lanes: all(".lane").map(lane => [at(lane, .1, .25), at(lane, .4, .5), at(lane, .8, .25), at(lane, .8, .75)]),
          marks: all("#load .over span").map(one => (one.getBoundingClientRect().right - box.x) / box.width),
          red: +getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]};
    })()"""
    flags = ["--window-size=1200,900", f"--blink-settings=preferredColorScheme={scheme}"]
    found = chromium(write_report(tmp_path / "run"), expression, *flags)
    assert found["lanes"] == [["load"] * 4, ["load", "idle", "busy", "load"]]
    assert found["marks"] == pytest.approx([0.5, 1], abs=0.01)
    assert (found["red"] < 128) == is_dark


changes = st.lists(st.tuples(st.integers(0, 9), st.integers(0, 2), st.integers(0, 3)), min_size=1, max_size=6)


@settings(max_examples=40)
@given(st.lists(changes, min_size=1, max_size=3), st.integers(0, 9))
def test_loads_agree_with_a_count_of_each_second(tmp_path_factory, sittings, start):
    folder, running = tmp_path_factory.mktemp("run"), np.zeros((3, 10 * len(sittings)))
    for number, loads in enumerate(sittings):
        loads.sort(key=lambda load: load[0])
        with Run(folder) as run:
            for end, part in (
                (5, [one for one in loads if one[0] < 5]),
                (10, [one for one in loads if one[0] >= 5]),
            ):
                run.add(
                    tr.Batch(), metrics={"time": end, **{f"idle_share/{i}": 0 for i in range(3)}}, loads=part
                )
        for time, engine, count in loads:
            running[engine, 10 * number + time : 10 * number + 10] = count
    found = timeline.measure(RunReader(folder), history_of(folder), start, 10 * len(sittings))
    fine = running[:, start:].repeat(timeline.COLUMNS, axis=1).reshape(3, timeline.COLUMNS, -1)
    assert np.allclose(found.running, fine.mean(axis=2))
    assert np.allclose(found.idle, (fine == 0).mean(axis=2))


def test_a_stream_with_evaluations_between_its_batches(tmp_path):
    prompts = [{"prompt_ids": [row + 1], "question": f"Question {row}?"} for row in range(12)]
    with Run(tmp_path) as run, tr.Rollout([Scripted(), Scripted()], n=2) as rollout:

        def record(batch):
            metrics = {**rollout.metrics, "loss": math.nan if run.batches else 1.0}
            run.add(batch, metrics=metrics, loads=rollout.loads, failures=rollout.failures)

        record(rollout.generate(prompts[:1]))
        keep = lambda group: group["prompt_ids"][0][0] > 3  # noqa: E731
        for batch in rollout.stream(prompts, groups=3, keep=keep, shuffle=False):
            record(batch)
            record(rollout.generate([*prompts[:2], {"prompt_ids": []}], on_error="skip"))
    page = write_report(tmp_path)
    assert re.match(r"Prompts delivered 16 \S+ filtered 3 \S+ failed 3 ", words(page, "prompts"))
    assert "Samples 32 in 16 groups" in words(page, "figures")
    assert "MFU unknown" in words(page, "figures")
    assert words(page, "failures").count("is empty") == 3
    assert "not finite in 6 batches" in words(page, "batches")
    assert "Question 0?" in words(page, "groups")
    assert "imulated" not in words(page)


def test_the_idle_share_is_that_of_the_lanes_where_a_batch_has_loads_alone(tmp_path):
    with Run(tmp_path) as run:
        run.add(tr.Batch(), metrics={"time": 6}, loads=[(0, 0, 1), (6, 0, 0)])
        run.add(tr.Batch(), metrics={"time": 10, "seconds": 4, "idle_share": 0.5}, loads=[(8, 0, 1)])
    assert "Idle 20.0%" in words(write_report(tmp_path), "figures")


def test_figures_and_the_choice_of_groups(tmp_path, rows):
    with Run(tmp_path) as run:
        for group in range(20):
            metrics = {"time": 2 * group + 2, "seconds": 2, "idle_share": group % 2 / 2, "mfu": 0.1}
            run.add(rows(group, [5] * 9 + [105 if 8 <= group < 12 else 5]), metrics=metrics)
    page = write_report(tmp_path)
    for figure in ("Tokens per second 35 ", "Idle 25.0%", "Time 40 s", "Tokens 1,400", "MFU 10.0%"):
        assert figure in words(page, "figures")
    assert "p50 5 p90 5 p99 105 max 105" in words(page, "lengths")
    assert "holds 35.7%" in words(page, "lengths")  # 4 of 105 and 16 of 5
    assert "No loads were recorded" in words(page, "load")
    chosen = re.findall(r"(?:longest|first|last) group (\d+)", words(page, "groups"))
    assert list(map(int, chosen)) == [8, 9, 10, 11, 0, 1, 2, 3, 16, 17, 18, 19]
    assert words(page, "groups").count("sample 9 tokens 105") == 4


@pytest.mark.parametrize(
    "batches",
    [
        [],
        [({}, {})],
        [({"x": [1]}, {"time": 0, "idle_share": math.nan, "seconds": 1, "prompts/failed": math.inf})],
        [({"group": [None, "a"], "response_tokens": [None, 0]}, {"big": sign * 1e308}) for sign in (1, -1)],
        [({"response_ids": ["text"], "prompt": [b"\xff"], "finish_reason": [{"a": 1}]}, {"mfu": math.inf})],
        [({"response_ids": torch.ones(2, 3), "group": torch.ones(2, 2)}, {"batch": 3, "prompts/pending": 1})],
    ],
)
def test_any_run_has_a_report(tmp_path, batches):
    with Run(tmp_path, settings={"path": "\udcff"}) as run:
        for columns, metrics in batches:
            run.add(tr.Batch(columns), metrics=metrics)
        assert f"{len(batches)} batch" in words(write_report(tmp_path))


def test_the_page_is_small_for_a_large_run(tmp_path, rows, decoder):
    random, engines = np.random.default_rng(0), 1024
    tokenizer = decoder({1: "word " * 20_000})
    with Run(tmp_path) as run:
        for number in range(60):
            times = np.sort(random.uniform(number, number + 1, 2000))
            loads = zip(
                times, random.integers(0, engines - 1, 2000), random.integers(0, 9, 2000), strict=True
            )
            metrics = {f"idle_share/{engine}": 0.5 for engine in range(engines)}
            metrics |= {"time": number + 1, **{f"own/{index}": random.random() for index in range(100)}}
            failures = dict.fromkeys(range(20), "reason " * 200)
            run.add(
                rows(number, [1] * 12), metrics=metrics, loads=loads, failures=failures, tokenizer=tokenizer
            )
    page = write_report(tmp_path)
    assert page.stat().st_size < 1_000_000
    assert "mean of 32 engines. The idlest: engine 1023 (100.0%)" in words(page, "load")
    assert "The last 6 batches" in words(page, "load")
    assert "1,200 groups failed. These are the first 50" in words(page, "failures")
    assert "68 more metrics" in words(page, "batches")


def test_the_command_reports_a_simulation_as_one(tmp_path):
    def tailrace(*arguments):
        return subprocess.run([sys.executable, "-m", "tailrace", *arguments], capture_output=True, text=True)

    refused = tailrace("report", tmp_path)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "not a run folder" in refused.stderr
    options = ["--policy", "contiguous", "--steps", "2", "--groups", "8", "--json"]
    figures = json.loads(tailrace("simulate", *options, "--out", tmp_path).stdout)
    assert tailrace("report", tmp_path).stdout == f"{tmp_path / 'report.html'}\n"
    said = words(tmp_path / "report.html")
    assert "Simulated. No model ran." in said
    assert (
        f"Tokens per second {figures['tokens_per_second']:,.0f} simulated Idle {figures['idle_share']:.1%}"
        in said
    )
