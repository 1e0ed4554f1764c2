r"""The final number in a text, as models and data sets write it. Its time is linear in the text's length.

The first of these that a text has is its answer: the last `\boxed{}`, the last `#### 18`, the last "the answer
is 18", the last number. A hedge such as "18 or 19" is none. LaTeX and Unicode are first rewritten to plain forms
such as `-1/2` and `3e8`, so that one pattern reads every number.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

# In a number or by its exponent. A longer number counts as none, since computing 1e999999999 takes minutes.
MOST_DIGITS = 1000
SCALES = {"%": Fraction(1, 100), "percent": Fraction(1, 100)} | {
    word: Fraction(1000**power)
    for power, word in enumerate(("thousand", "million", "billion", "trillion"), 1)
}

_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3}(?!\d))++|\d++)(?:\.\d++)?+|(?<!\.)\.\d++)(?:e[-+]?\d++)?+"
_CURRENCY = "[$€£¥₹]"
_NUMBER = re.compile(
    rf"""(?<![a-z\d])                                   # the 2 of CO2 is no number
    (?:(?<![-)\]}}%])(?P<minus>-){_CURRENCY}?+)?        # the hyphen of 3-4 or (3)-4 is no sign
    (?:(?P<whole>\d++)[ ](?=\d++/\d))?                  # as in 2 1/2
    (?P<top>{_DECIMAL})(?:[ ]?/[ ]?(?P<bottom>-?{_DECIMAL}))?
    (?:[ ]?(?P<scale>%|(?:{"|".join(filter(str.isalpha, SCALES))})\b))?""",
    re.IGNORECASE | re.VERBOSE,
)
_OPERAND = r"\s*+(?:\{\s*+(-?[\d.,]++)\s*+\}|(\d))"
_EXPONENT = r"10 ?\^ ?(?:[{(]([-+]?\d++)[})]|([-+]?\d++))"
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
# Applied in this order. They turn `\$1{,}200` into `$1,200`, `-\frac{1}{2}` into `-1/2` and `3 \cdot 10^8` into `3e8`.
_REWRITES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"[\N{MINUS SIGN}\N{EN DASH}\N{FULLWIDTH HYPHEN-MINUS}]", "-"),
    (r"[⁰¹²³⁴-⁹⁻]++", lambda found: f"^{found[0].translate(_SUPERSCRIPTS)}"),
    (r"[¼-¾⅐-⅞]", lambda found: " " + re.sub(r"\D", "/", unicodedata.normalize("NFKC", found[0]))),
    (r"\{,\}|,\\!", ","),
    (r"\b[Nn]egative (?=\d)", "-"),
    (r"\\(?:text)?color\{\w++\}|\\(?:pounds|euro|textdegree|degree)(?![a-z])", " "),
    (r"\s?\\over(?![a-z])\s?", "/"),
    (r"(?<=\d)(?:\\[,; ]|[\N{THIN SPACE}\N{NARROW NO-BREAK SPACE}])(?=\d{3}(?!\d))", ","),
    (r"\\(?:text[a-z]{0,3}|math[a-z]{2}|mbox|boldsymbol)\s*+\{([^{}]*+)\}", r" \1 "),
    (r"\\([$%])", r"\1"),
    (r"\\approx|≈", "="),
    (r"([<>])=", r"\1"),  # so that `x >= 18` does not read as `x = 18`
    (r"\^\{?\\circ\}?|\\(?:left|right|displaystyle|q?quad)\b|\\[,;:! ()\[\]]|\*\*|__|[`~]", " "),
    (r"(?<=[a-z])\s*+\^(?:[23]|-[123]|\{(?:[23]|-[123])\})(?!\d)", ""),  # of a unit, as in cm^2 or s^{-1}
    (rf"(-?)\\[cdt]?frac{_OPERAND}{_OPERAND}", r" \1\2\3/\4\5"),
    (" --", " "),  # which the line above makes of -\frac{-1}{4}
    (rf"(?<=\d)\s*+(?:\\times|\\cdot|[\N{{MULTIPLICATION SIGN}}·x*])\s*+{_EXPONENT}", r"e\1\2"),
    (rf"(?<![\d.]){_EXPONENT}", r"1e\1\2"),
    (r"[^\S\n]++", " "),
]
_BOX = re.compile(r"\\(?:boxed|fbox)\s*+\{(?!\s*+\})")
# What may stand between an announcement and its number, as in "The answer is: about $x = 3 * 6 = 18$".
_CALCULATION = r"[-+*/x\N{MULTIPLICATION SIGN}÷\d.,()$ ]{1,80}+="
_LEAD = rf"(?:[\s:*_\"']|{_CURRENCY}|about|approximately|(?:[a-z] ?)?=|{_CALCULATION}){{0,16}}+"
_THE_ANSWER_IS = (
    r"answer(?: to (?:the|this|your) [a-z]++)?+(?: is| (?:would|should|will|must) be|[\"']? ?[:=])"
    r"|(?<=final )answer(?= ?\n)|答案[是为:\N{FULLWIDTH COLON}]"
)
_ANNOUNCEMENTS = [
    re.compile(rf"####(?! ?\d\d?[.):] ?[a-z]){_LEAD}", re.IGNORECASE),  # "#### 2. Add them" is a heading
    re.compile(rf"(?:{_THE_ANSWER_IS})(?![\s:]{{0,9}}\n ?1[.)] ){_LEAD}", re.IGNORECASE),  # "1." opens a list
]
# A number next to one of these is only a part of an expression, as in `2\sqrt{3}`, `3x`, `18 - x` or `18:30`.
_PART_BEFORE = re.compile(r"(?:\^|√|\\sqrt|\\[cdt]?frac|\}(?=\{))[ {(]{0,2}$")
_PART_AFTER = re.compile(r" ?(?:\^|√|π|\\sqrt|\\pi|\+ ?\d|[-+/] ?[bnxyz]\b)|[abeijnxyz]\b|:(?!00)\d")
_OPERATOR = re.compile(r"[-+*/<>≤≥±^√π\\]")
_NO_UNIT = re.compile(r"[\d+\\]|^!|^ [nxyz]\b")  # in what follows a number that should stand alone
# Between the numbers of a hedge. No comma, since that restates: "$1.50, or 150 cents".
_OR = re.compile(rf"\$?(?P<unit> [a-z]++)? or (?:maybe |perhaps |possibly )?{_CURRENCY}?", re.IGNORECASE)


class Number(NamedTuple):
    value: Fraction
    scale: Fraction = Fraction(1)  # 1/100 after a percent sign, 10**6 after "million"

    def matches(self, reference: "Number") -> bool:
        """50% matches 50 and 0.5, since data sets write it either way, but not 0.5%."""
        if 1 in (self.scale, reference.scale) and self.value == reference.value:
            return True
        mine, theirs = self.value * self.scale, reference.value * reference.scale
        # A reference such as 0.3333333333333333 has been through a float, and stands for 1/3.
        return mine == theirs or (theirs.denominator > 1 and abs(mine - theirs) <= abs(theirs) / 10**15)

    def rounds_to(self, other: "Number") -> bool:
        """As 2/3 does to 0.67 and to 66.7%."""
        mine, theirs = self.value * self.scale, other.value * other.scale
        return self.matches(other) or any(round(mine, places) == theirs for places in range(1, 16))


def last_box(text: str) -> str | None:
    r"""What the last `\boxed{}` holds that is not empty. One that is never closed runs to the end."""
    if (opening := _last(_BOX.finditer(text))) is None:
        return None
    depth, rest = 1, text[opening.end() :]
    for brace in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return rest[: brace.start()]
    return rest


def final_number(text: str) -> Number | None:
    """The answer in a response or a worked solution."""
    if (boxed := last_box(text)) is not None:
        return only_number(boxed)
    text = _plain(text)
    for announcement in _ANNOUNCEMENTS:
        following = (_NUMBER.match(text, found.end()) for found in announcement.finditer(text))
        if number := _last(filter(None, following)):
            break
    else:
        number = _last(_NUMBER.finditer(text))
    return _read(number) if number and not _is_hedged(number) else None


def only_number(text: str) -> Number | None:
    """The number that a text is, apart from units and an `x =` before it. `(1, 2)` and `x + 1` are none."""
    named, _, text = _plain(text).rpartition("=")
    if re.search(r"[,;] ?[a-z] ?$", named):  # the second of two unknowns, as in `x = 1, y = 2`
        return None
    text = text.lstrip(" \n$+").replace("- ", "-")
    text = re.sub(r"(?<=\d) (?=\d{3}(?![\d/]))", ",", text)  # 1 000 000
    number = _NUMBER.search(text)
    if not number or _OPERATOR.search(text, 0, number.start()) or _NO_UNIT.search(text[number.end() :]):
        return None
    return _read(number)


def _is_hedged(number: re.Match[str]) -> bool:
    """As both numbers of "18 eggs or 19 eggs" are, and neither of "1/3 or 0.33" or "120 minutes or 2 hours"."""
    text = number.string
    for left, right in pairwise(_NUMBER.finditer(text)):
        between = number.end() in (left.end(), right.end()) and _OR.fullmatch(text, left.end(), right.start())
        if between and text.startswith(between["unit"] or "", right.end()):
            one, other = _read(left), _read(right)
            if one and other and not (one.rounds_to(other) or other.rounds_to(one)):
                return True
    return False


def _last(matches: Iterable[re.Match[str]]) -> re.Match[str] | None:
    return max(matches, key=re.Match.start, default=None)


def _plain(text: str) -> str:
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return text


def _read(number: re.Match[str]) -> Number | None:
    """The value of a match of `_NUMBER`. None if it is a part of an expression, too long, or divided by zero."""
    text, (start, end) = number.string, number.span()
    if _PART_BEFORE.search(text, max(start - 10, 0), start) or _PART_AFTER.match(text, end):
        return None
    exponents = re.findall(r"[eE][-+]?(\d+)", number[0])
    if end - start > MOST_DIGITS or any(int(exponent) > MOST_DIGITS for exponent in exponents):
        return None
    whole, top, bottom = (
        Fraction((number[name] or default).replace(",", ""))
        for name, default in (("whole", "0"), ("top", "0"), ("bottom", "1"))
    )
    if not bottom:
        return None
    sign = -1 if number["minus"] else 1
    return Number(sign * (whole + top / bottom), SCALES.get((number["scale"] or "").lower(), Fraction(1)))
