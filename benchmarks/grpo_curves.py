"""Draws docs/images/grpo.svg, and prints its table, from run folders of examples/grpo.py.

python benchmarks/grpo_curves.py runs/grpo-*
"""

import sys
from pathlib import Path

from tailrace.runs import RunReader

TARGET = Path(__file__).parents[1] / "docs" / "images" / "grpo.svg"
COLOURS = ["#2a78d6", "#d9661f", "#1a9468"]  # by seed
WIDTH, HEIGHT, LEFT, TOP, GAP = 340, 190, 44, 58, 56  # of a panel's plot, and around it


def series(run, name):
    return {entry.number: entry.metrics[name] for entry in run.entries() if name in entry.metrics}


def text(x, y, words, anchor="middle", colour="#444"):
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def panel(runs, staleness, left, steps):
    def at(step, reward):
        return round(left + WIDTH * step / steps, 1), round(TOP + HEIGHT * (1 - reward), 1)

    def line(points, style):
        path = " ".join("{},{}".format(*at(*point)) for point in points)
        return f'<polyline points="{path}" fill="none" {style}/>'

    yield text(left, TOP - 12, f"Staleness {staleness}", "start", "#111")
    yield text(left + WIDTH / 2, TOP + HEIGHT + 36, "step")
    for reward in (0, 0.25, 0.5, 0.75, 1):
        yield line([(0, reward), (steps, reward)], 'stroke="#e4e4e4"')
        yield text(left - 8, at(0, reward)[1] + 4, reward, "end")
    for step in range(0, steps + 1, max(1, steps // 6)):
        yield text(at(step, 0)[0], TOP + HEIGHT + 18, step)
    for run in runs:
        if run.settings["staleness"] == staleness:
            colour, held_out = COLOURS[run.settings["seed"] % len(COLOURS)], series(run, "held_out_reward")
            yield line(series(run, "reward").items(), f'stroke="{colour}" opacity="0.35"')
            yield line(held_out.items(), f'stroke="{colour}" stroke-width="2.2"')
            for point in held_out.items():
                yield '<circle cx="{}" cy="{}" r="3.2" fill="{}"/>'.format(*at(*point), colour)


def picture(runs):
    bounds = sorted({run.settings["staleness"] for run in runs})
    steps = max(max(series(run, "reward")) for run in runs)
    width, height = LEFT + len(bounds) * (WIDTH + GAP) - GAP + 16, TOP + HEIGHT + 46
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif"'
    yield ' font-size="13"><rect width="100%" height="100%" fill="white"/>'
    yield text(LEFT, 20, "Mean reward: held out (thick) and of the training batch (thin)", "start", "#111")
    for place, seed in enumerate(sorted({run.settings["seed"] for run in runs}, reverse=True)):
        yield text(width - 16 - 60 * place, 20, f"● seed {seed:d}", "end", COLOURS[seed % len(COLOURS)])
    for place, staleness in enumerate(bounds):
        yield from panel(runs, staleness, LEFT + place * (WIDTH + GAP), steps)
    yield "</svg>\n"


def main(folders):
    runs = sorted(map(RunReader, folders), key=lambda run: (run.settings["staleness"], run.settings["seed"]))
    TARGET.write_text("\n".join(picture(runs)), encoding="utf-8")
    print("| Staleness | Seed | Held out, before | After | Rise | Largest `logprob_gap` |")
    print("|---|---|---|---|---|---|")
    for run in runs:
        first, *_, last = series(run, "held_out_reward").values()
        gap = max(series(run, "logprob_gap").values())
        figures = f"{first:.2f} | {last:.2f} | {last - first:.2f} | {gap:.1e}"
        print(f"| {run.settings['staleness']} | {run.settings['seed']} | {figures} |")


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
