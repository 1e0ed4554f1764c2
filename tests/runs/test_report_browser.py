"""Reports in real Chromium, which is launched once."""

import math
import os
import shutil

import pytest
from runs.browser import launched
from runs.test_episodes import Letters, episodes
from runs.test_report_rewards import batch, folder

from tailrace.runs import Run
from tailrace.runs.report import groups, text, write_comparison, write_report

pytestmark = pytest.mark.slow

HOSTILE = (
    "\n</pre></title></style></svg></script>\"'><script>window.ran = 1</script>"
    "<img src=x onerror='window.ran = 1'><hostile>{{ 7 * 7 }} &lt; <!--"
)
UNSEEN, SPELLED = "\x00\x1b\u2028\u202e\u200f\udc80", r"\x00\x1b\u2028\u202e\u200f\udc80"
PHONE, LAPTOP = 360, 1280
OVERFLOW = "document.documentElement.scrollWidth - innerWidth"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = shutil.which("chromium")
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with launched(program, tmp_path_factory.mktemp("profile")) as browser:
        yield browser


def check_is_inert(browser, page):
    for width in (PHONE, LAPTOP):
        browser.open(page, width=width)
        browser.evaluate("all('details').forEach(one => one.open = true)")
        assert browser.evaluate(f"[window.ran ?? 0, all('hostile, img, script').length, {OVERFLOW}]") == [
            0,
            1,
            0,
        ]
        assert [one["request"]["url"] for one in browser.seen("Network.requestWillBeSent")] == [page.as_uri()]
        assert browser.seen("Log.entryAdded") + browser.seen("Runtime.exceptionThrown") == []


def hostile(path, reward, decoder):
    with Run(path, settings={"model": HOSTILE, HOSTILE: [HOSTILE, reward]}) as run:
        for step in range(2):
            columns = {
                "prompt": [[{"role": HOSTILE, "content": HOSTILE}], UNSEEN],
                HOSTILE: [HOSTILE, "x" * 999],
            }
            columns |= {"source": [HOSTILE, UNSEEN], "finish_reason": [HOSTILE, "stop"]}
            rows = batch({2 * step: [reward] * 2, 2 * step + 1: [1 - reward]}, version=step, **columns)
            tokenizer = decoder({2: HOSTILE, 3: UNSEEN + "y" * 99_999})
            run.add(rows, metrics={HOSTILE: 1}, failures={1: HOSTILE}, tokenizer=tokenizer)
    return path


def test_hostile_text_stays_text(tmp_path, browser, decoder):
    name = "<img src=x onerror='window.ran = 1'>\u202e\udcff"
    runs = [hostile(tmp_path / f"{name}{reward}", reward, decoder) for reward in (0, 1)]
    for page in (write_report(runs[0], tmp_path / "one.html"), write_comparison(runs, tmp_path / "two.html")):
        check_is_inert(browser, page)
        assert browser.evaluate("document.title").startswith(
            "<img src=x onerror='window.ran = 1'>\\u202e\\udcff0"
        )
        short, long = browser.texts(".response")[:2]
        assert short == HOSTILE
        assert long.startswith(SPELLED + "y") and "y [… 98,005 characters left out …] y" in long


def test_the_check_would_notice_markup_and_the_policy_would_stop_it(tmp_path, browser, decoder, monkeypatch):
    unescaped = text.environment().overlay(autoescape=False)
    monkeypatch.setattr(text, "environment", lambda: unescaped)
    with pytest.raises(AssertionError):
        check_is_inert(browser, write_report(hostile(tmp_path, 0, decoder)))
    assert browser.evaluate("[window.ran ?? 0, all('hostile').length > 0]") == [0, True]


def test_text_from_tools_stays_text(tmp_path, browser):
    with Run(tmp_path) as run:
        rows = episodes((0, 0, HOSTILE, HOSTILE, HOSTILE + "\x1b", "y" * 700))
        run.add(rows, metrics={}, tokenizer=Letters())
    check_is_inert(browser, write_report(tmp_path))
    assert browser.texts(".part pre") == [HOSTILE, HOSTILE, HOSTILE + "\\x1b", "y" * 700]
    _, trained, masked, again = browser.evaluate(
        "all('.part pre').map(one => getComputedStyle(one).background)"
    )
    assert trained == again != masked


def test_groups_are_searched_filtered_and_sorted(tmp_path, browser, monkeypatch):
    rewards = {0: [math.nan] * 2, 1: [1, 1], 2: [0, 0.5], 3: [0, 1, 1]} | {
        group: [0, 0] for group in range(4, 50)
    }
    prompts = ["Apples", "Pears", "apple pie", "Plums", *["Figs"] * 46]
    reasons = ["length" if group == 2 else "stop" for group in rewards]
    monkeypatch.setattr(groups, "MAX_GROUPS", 30)
    browser.open(write_report(folder(tmp_path, batch(rewards, prompt=prompts, finish_reason=reasons))))

    def listed():
        return browser.texts(".preview")

    assert len(listed()) == 20
    browser.click(".more")
    assert listed() == prompts[:30] and browser.evaluate("all('.more')[0].hidden")
    for name, expected in {
        "all right": [1],
        "mixed": [2, 3],
        "cut short": [2],
        "reward missing": [0],
    }.items():
        browser.click(f"button[value='{name}']")
        assert listed() == [prompts[group] for group in expected]
    browser.click("button[value='all wrong']")
    assert browser.texts("[role=status]") == ["26 found; 20 more are not on this page"]

    browser.click("button[value='']")
    for order, first in {
        "Highest reward": "Pears",
        "Widest spread": "Plums",
        "Lowest reward": "Figs",
    }.items():
        browser.choose(order)
        assert listed()[0] == first
    browser.type("input", "APPLE")
    assert listed() == ["apple pie", "Apples"]  # a group without a reward comes last
    browser.click("button[value='mixed']")
    assert listed() == ["apple pie"]
    browser.type("input", "(")
    assert listed() == []


@pytest.mark.parametrize(("width", "rows"), [(LAPTOP, 1), (PHONE, 4)])
def test_siblings_stand_side_by_side_where_there_is_room(tmp_path, browser, width, rows):
    browser.open(write_report(folder(tmp_path, batch({0: [0, 0], 1: [0, 1, 0.5, 0]}))), width=width)
    browser.click(".group:last-child summary")
    assert browser.texts(".group:last-child[open] .reward") == ["1", "0.5", "0", "0"]
    assert len(set(browser.evaluate("all('.group:last-child .sample').map(one => one.offsetTop)"))) == rows


def test_a_comparisons_prompts_are_filtered_and_its_curves_read(tmp_path, browser):
    def training(name, last):
        return folder(
            tmp_path / name, batch({9: [0.25]}, prompt=["z"]), batch(last, version=1, prompt=list("abc"))
        )

    runs = training("a", {0: [0], 1: [1], 2: [0]}), training("b", {0: [0.5], 1: [0], 2: [1]})
    browser.open(write_comparison(runs))
    browser.click("button[value='better']")
    assert browser.texts(".preview") == ["c", "a"]
    assert browser.texts(".chart:first-child [data-points]") == ["0.333", "0.5"]
    browser.point(".area", across=0.1)
    assert browser.texts(".chart:first-child :is(.at, [data-points])") == ["step 0", "0.25", "0.25"]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_idle_time_is_drawn_where_it_was(tmp_path, rows, browser, scheme):
    with Run(tmp_path) as run:
        run.add(rows(0), metrics={"time": 5}, loads=[(0, 0, 4), (0, 1, 4), (2.5, 1, 0)])
        run.add(rows(1), metrics={"time": 10}, loads=[(5, 1, 2), (10, 0, 0), (10, 1, 0)])
    browser.open(write_report(tmp_path), scheme=scheme)
    browser.point(".lane")
    found = browser.evaluate("""(() => {
        const box = all(".lane")[1].getBoundingClientRect();
        const at = (lane, x, y) => document.elementFromPoint(box.x + x * box.width,
            lane.getBoundingClientRect().y + y * box.height).getAttribute("class");
        return {
          lanes: all(".lane").map(lane => [at(lane, .1, .25), at(lane, .4, .5), at(lane, .8, .25), at(lane, .8, .75)]),
          marks: all("#load .over span").map(one => (one.getBoundingClientRect().right - box.x) / box.width),
          red: +getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]};
    })()""")
    assert found["lanes"] == [["load"] * 4, ["load", "idle", "busy", "load"]]
    assert found["marks"] == pytest.approx([0.5, 1], abs=0.01)
    assert (found["red"] < 128) == (scheme == "dark")
