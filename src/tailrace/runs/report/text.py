"""How values read on the page. Everything that a template prints is escaped."""

import json
import math
import re
from typing import Any

import jinja2
from markupsafe import Markup

# Controls, lone surrogates and the marks that reverse text would hide what a model wrote.
_UNSEEN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def environment() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("tailrace.runs.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_visible,
    )
    templates.filters |= {"number": number, "share": share, "duration": duration, "cut": cut}
    return templates


def number(value: float | None) -> str:
    if value is None:
        return "\N{EN DASH}"
    if not math.isfinite(value):
        return json.dumps(value)
    return f"{value:,.0f}" if 100 <= abs(value) < 1e15 else f"{value:.3g}"


def share(value: float | None) -> str:
    return f"{value:.1%}" if value is not None and abs(value) < 1e3 else number(value)


def duration(seconds: float) -> str:
    size, unit = time_unit(seconds)
    return f"{number(seconds / size)} {unit}"


def time_unit(seconds: float) -> tuple[int, str]:
    return (1, "s") if seconds < 600 else (60, "min") if seconds < 36_000 else (3600, "h")


def cut(value: Any, most: int = 200) -> str:
    """Any value as text. Of a long one, the start and the end, where an answer usually stands."""
    if not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False, default=_described)
    if len(value) <= most + 40:
        return str(value)
    tail = most // 3
    return f"{value[: most - tail]} [… {len(value) - most:,} characters left out …] {value[-tail:]}"


def _described(value: Any) -> str:
    return f"{len(value):,} bytes" if isinstance(value, bytes) else str(value)


def _visible(value: Any) -> Any:
    if isinstance(value, str) and not isinstance(value, Markup):
        return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], value.replace("\r\n", "\n"))
    return value
