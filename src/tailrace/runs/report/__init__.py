"""Run folders as one HTML page, which fetches nothing and whose size is bounded whatever the runs'.

Rewards come from the samples, never from the journal. Memory holds one shard and a few numbers for each sample;
text is read only for the groups that the page shows. Users' text is escaped, and never enters the page's script.

Read in this order:

- `history`: what the journal says.
- `samples`: the shards' numbers, as arrays by sample and by group.
- `results`: both together, with each group's outcome.
- `rewards`, `overview`: the figures and charts that a page opens with.
- `groups`, `conversation`: which groups are shown, and their text.
- `matching`, `comparison`: the prompts that runs share, and how they changed.
- `timeline`, `charts`: numbers to shapes.
- `text`: numbers and cells to words, and the templates to a page.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from tailrace._files import replacing
from tailrace.errors import InputError
from tailrace.runs.reader import RunReader
from tailrace.runs.report import comparison, groups, overview, text, timeline
from tailrace.runs.report.results import Results

CLOSE_UP = 6  # batches, drawn again where the whole run has too many to tell apart

_Path = str | os.PathLike[str]


def write_report(path: _Path, out: _Path | None = None) -> Path:
    """Write the page of the run in `path` to `out`, or else to its `report.html`, and return where it is."""
    target = _target(out, Path(path, "report.html"))
    results = Results(RunReader(path))
    run, history = results.run, results.history
    whole, close_up = timeline.draw(run, history, 0.0, history.seconds), None
    if len(history.ends) > 4 * CLOSE_UP:
        close_up = timeline.draw(run, history, history.ends[-CLOSE_UP - 1], history.seconds)
    page = text.render(
        "run.html",
        results=results,
        overview=overview.Overview(results, whole),
        groups=groups.to_show(results),
        filters={name: int(flags.sum()) for name, flags in groups.filters(results).items()},
        timelines=[one for one in (whole, close_up) if one],
        close_up=CLOSE_UP,
    )
    return _write(page, target)


def write_comparison(paths: Sequence[_Path], out: _Path | None = None) -> Path:
    """Compare runs with the first. Write the page to `out`, or else to the last one's `comparison.html`."""
    target = _target(out, Path(paths[-1], "comparison.html"))
    runs = [RunReader(path) for path in paths]  # all of them, so that a mistyped one is refused at once
    page = text.render("comparison.html", comparison=comparison.Comparison([Results(run) for run in runs]))
    return _write(page, target)


def _target(out: _Path | None, default: Path) -> Path:
    # The suffix keeps a slip such as `--out DIR/run.json` from replacing a run's own file.
    if out is not None and Path(out).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"the report's file must end in .html, and {out} does not")
    return default if out is None else Path(out)


def _write(page: str, target: Path) -> Path:
    try:
        with replacing(target) as file:
            file.write(page.encode())
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}; choose another --out") from None
    return target
