"""How values read on the page. Everything that a template prints is escaped."""

import base64
import hashlib
import json
import math
import re
from importlib.resources import files

import jinja2

# Controls, line separators, lone surrogates and marks of direction, which would hide or reorder the text around.
_UNSEEN = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def environment() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"number": number, "share": share, "duration": duration, "cut": cut}
    templates.filters |= {"counted": counted, "signed": signed}
    return templates


def render(template: str, **values: object) -> str:
    """A whole page. Its policy lets the browser run the one script with this hash, and fetch nothing."""
    script = (files(__package__) / "templates" / "page.js").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = environment().get_template(template).render(script=script, script_hash=digest, **values)
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], page.replace("\r\n", "\n"))


def number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "\N{EN DASH}"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e15 else f"{value + 0.0:.3g}"


def signed(value: float) -> str:
    return f"+{number(value)}" if value > 0 else number(value)


def share(value: float | None) -> str:
    return f"{value:.1%}" if value is not None and abs(value) < 1e3 else number(value)


def counted(count: float, noun: str) -> str:
    return f"{number(count)} {noun}" + ("" if count == 1 else "es" if noun.endswith(("ch", "sh")) else "s")


def duration(seconds: float) -> str:
    size, unit = time_unit(seconds)
    return f"{number(seconds / size)} {unit}"


def time_unit(seconds: float) -> tuple[int, str]:
    return (1, "s") if seconds < 600 else (60, "min") if seconds < 36_000 else (3600, "h")


def cut(value: object, most: int = 200) -> str:
    """A value as text. Of a long one, the start and the end, where an answer usually stands."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_described)
    if len(text) <= most + 40:
        return text
    tail = most // 3
    return f"{text[: most - tail]} [… {len(text) - most:,} characters left out …] {text[-tail:]}"


def _described(value: object) -> str:
    return f"{len(value):,} bytes" if isinstance(value, bytes) else str(value)
