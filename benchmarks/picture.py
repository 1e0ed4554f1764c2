"""Remakes docs/images/idle.png, the report's timelines of three simulations on one axis. Needs Chromium."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tailrace.runs import RunReader
from tailrace.runs.report import timeline
from tailrace.runs.report.history import History
from tailrace.runs.report.text import environment

TARGET = Path(__file__).parents[1] / "docs" / "images" / "idle.png"
RUNS = [("contiguous", 0), ("tail", 0), ("tail", 1)]  # policy, staleness
STEPS = 6
WIDTH, HEIGHT = 880, 544

PAGE = """
{% from "timeline.html" import lanes, legend %}
<!doctype html><meta charset="utf-8">
<style>{% include "style.css" %}
body { padding: 14px 22px; background: var(--card); }
h3 { display: flex; justify-content: space-between; margin: 10px 0 2px; }
.timeline { --lane: 14px; --gap: 1px; display: block; }
.side, .timeline:not(:last-of-type) .axis { display: none; }
.plot { padding-top: 0; }
.over { bottom: 0; }
.timeline:last-of-type .over { bottom: 24px; }
.over span { font-size: 0; }
.over span::after { top: 0; }
</style>
<p><b>Simulated:</b> {{ steps }} batches of the synthetic workload on {{ panels[0][2].engines }} engines,
  a lane for each.</p>
{{ legend(panels[0][2].peak) }}
{% for settings, history, timeline in panels %}
<h3>
  <span>{{ settings.policy }} <span class="note">max_staleness={{ settings.max_staleness }}</span></span>
  <span>{{ history.seconds | duration }} · {{ "%.0f" % (100 * history.idle_share) }}% idle</span>
</h3>
{{ lanes(timeline) }}
{% endfor %}
"""


def simulate(folder, policy, staleness):
    options = ["--policy", policy, "--max-staleness", str(staleness), "--steps", str(STEPS), "--out", folder]
    subprocess.run([sys.executable, "-m", "tailrace", "simulate", *options], check=True)
    run, history = RunReader(folder), History()
    for entry in run.entries():
        history.add(entry, groups=run.settings["groups"])
    return run, history


def main():
    chromium = shutil.which("chromium") or sys.exit("chromium is not on PATH")
    with tempfile.TemporaryDirectory() as scratch:
        runs = [simulate(f"{scratch}/{index}", *run) for index, run in enumerate(RUNS)]
        end = max(history.seconds for _, history in runs)
        peak = max(timeline.draw(run, history, 0, end).peak for run, history in runs)
        panels = [
            (run.settings, history, timeline.draw(run, history, 0, end, peak=peak)) for run, history in runs
        ]
        page = Path(scratch, "page.html")
        page.write_text(environment().from_string(PAGE).render(steps=STEPS, panels=panels), encoding="utf-8")
        flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
        flags += " --disable-component-update --disable-sync --hide-scrollbars --disable-lcd-text"
        flags += f" --force-device-scale-factor=1.5 --window-size={WIDTH},{HEIGHT}"
        flags += " --no-sandbox" * (os.geteuid() == 0)
        paths = [f"--user-data-dir={scratch}/profile", f"--screenshot={TARGET}", page.as_uri()]
        subprocess.run([chromium, *flags.split(), *paths], check=True, capture_output=True)
    print(f"{TARGET}: {TARGET.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
