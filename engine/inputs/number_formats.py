"""A cell's value as its Excel number format shows it. Month and day names are English, and the decimal mark a point."""

import datetime
import decimal
import functools
import operator
import re
from fractions import Fraction
from typing import NamedTuple

_TOKEN = re.compile(
    r"""
    "(?P<text>[^"]*)" | \\(?P<letter>.) | (?P<space>_.) | \*. | \[\$(?P<currency>[^]-]*)[^]]*\]
    | \[(?P<relation>[<>=]{1,2})(?P<bound>-?[\d.]+)\]
    | (?P<code>\[(?:h+|m+|s+)\] | general | am/pm | a/p | e[+-] | y+ | m+ | d+ | h+ | s+ | aaa+ | [beg]+ | [0#?.,%/@;])
    | \[[^]]*\] | (?P<other>.)
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_RELATIONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq}
_DIGITS = ("0", "#", "?")
_LONGEST_FORMAT = 255  # as in Excel
_SECONDS = {"h": 3600, "m": 60, "s": 1}
_EXACT = decimal.Context(prec=1000, rounding=decimal.ROUND_HALF_UP)
# Excel shows these in the reader's own locale, so they come out as ISO dates.
_LOCAL_DATES = re.compile(r"mm-dd-yy$|m/d/yy h:mm$|\[\$-(f800|f400|x-sys)", re.IGNORECASE)
# openpyxl misspells these two of Excel's built-in formats.
_BUILT_IN = {
    '_("$"* #,##0.00_)_("$"* \\(#,##0.00\\)_("$"* "-"??_)_(@_)': '"$"#,##0.00;"$"(#,##0.00);"$-"',
    "mmss.0": "mm:ss.0",
}

Moment = datetime.datetime | datetime.date | datetime.time | datetime.timedelta


class _Token(NamedTuple):
    code: str  # in lower case. Empty for text
    text: str


class _Section(NamedTuple):
    tokens: list[_Token]
    condition: tuple[str, float] | None

    @property
    def codes(self) -> list[str]:
        return [token.code for token in self.tokens]

    def holds_for(self, value: float) -> bool:
        assert self.condition is not None
        relation, bound = self.condition
        return _RELATIONS.get(relation, operator.ne)(value, bound)


def general(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.15g}"  # as many digits as Excel keeps


def shown(value: str | float | Moment, number_format: str) -> str | None:
    """None where the format leaves it to the locale, or says nothing of such a value."""
    if number_format == "General" or len(number_format) > _LONGEST_FORMAT or _LOCAL_DATES.match(number_format):
        return None
    sections = _sections(_BUILT_IN.get(number_format, number_format))
    if isinstance(value, str):
        if "@" not in sections[-1].codes:
            return None
        inner = [token for token in sections[-1].tokens if token.code != "_"]
        return "".join(value if token.code == "@" else token.text for token in inner)
    numeric = [section for section in sections[:3] if "@" not in section.codes]
    if not numeric:
        return None
    if isinstance(value, int | float):
        return _number(value, numeric)
    if any(re.fullmatch("aaa+|[beg]+", code) for code in numeric[0].codes):  # Asian calendars' weekdays, eras and years
        return None
    return _moment(value, numeric[0].tokens)


@functools.lru_cache(maxsize=1024)
def _sections(number_format: str) -> list[_Section]:
    """For positive numbers, negative ones, zero and text, unless they have conditions."""
    sections = [_Section([], None)]
    for found in _TOKEN.finditer(number_format):
        if found["code"] == ";":
            sections.append(_Section([], None))
        elif found["relation"]:
            sections[-1] = sections[-1]._replace(condition=(found["relation"], float(found["bound"])))
        elif found["code"]:
            sections[-1].tokens.append(_Token(found["code"].lower(), found["code"]))
        elif found["space"]:
            sections[-1].tokens.append(_Token("_", " "))
        elif text := found["text"] or found["letter"] or found["currency"] or found["other"]:
            sections[-1].tokens.append(_Token("", text))
    return sections


# Numbers


def _number(value: float, sections: list[_Section]) -> str:
    """Without the spaces that only line up a column."""
    section, signed = _section_for(value, sections)
    size = abs(decimal.Decimal(general(value)))
    codes = section.codes
    with decimal.localcontext(_EXACT):
        size *= 100 ** codes.count("%")
        if "general" in codes:
            text = "".join(general(abs(value)) if token.code == "general" else token.text for token in section.tokens)
        elif "/" in codes and codes[codes.index("/") - 1] in _DIGITS:
            text = _fraction(size, section.tokens)
        elif "e+" in codes or "e-" in codes:
            text = _scientific(size, section.tokens)
        else:
            text = _fixed(size, section.tokens)
    is_zero = set(codes) & set(_DIGITS) and not re.search("[1-9]", text)
    return "-" * (signed and value < 0 and not is_zero) + text.strip()


def _section_for(value: float, sections: list[_Section]) -> tuple[_Section, bool]:
    """Also whether a minus goes before it. A section that is only for negative numbers has its own."""
    if not any(section.condition for section in sections):
        if value < 0 and len(sections) > 1:
            return sections[1], False
        return sections[2 if value == 0 and len(sections) > 2 else 0], True
    for section in sections:
        if section.condition is None or section.holds_for(value):
            only_negative = section.condition and section.condition[0] in ("<", "<=") and section.condition[1] <= 0
            return section, not only_negative
    return _sections("General")[0], True


def _fixed(size: decimal.Decimal, tokens: list[_Token]) -> str:
    places = [at for at, token in enumerate(tokens) if token.code in _DIGITS]
    if not places:
        return "".join(token.text for token in tokens)
    point = next((at for at, token in enumerate(tokens) if token.code == "."), places[-1] + 1)
    commas = [at for at, token in enumerate(tokens) if token.code == "," and at > places[0]]
    grouping = [at for at in commas if any(at < place < point for place in places)]
    scaling = [at for at in commas if at not in grouping and tokens[at - 1].code in (*_DIGITS, ",")]
    decimals = sum(place > point for place in places)
    whole, _, rest = f"{size / 1000 ** len(scaling):.{decimals}f}".partition(".")
    kept = [_Token("", "") if at in grouping + scaling else token for at, token in enumerate(tokens)]
    return _whole(whole.lstrip("0"), kept[:point], bool(grouping)) + _decimals(rest.rstrip("0"), kept[point:])


def _whole(digits: str, tokens: list[_Token], grouped: bool) -> str:
    """Fills the places from the right. The first takes all that are left."""
    left = list(digits)
    first = next((at for at, token in enumerate(tokens) if token.code in _DIGITS), None)
    if first is None:
        return "".join(token.text for token in tokens) + digits
    backwards = []
    count = 0
    for at, token in reversed(list(enumerate(tokens))):
        if token.code not in _DIGITS:
            backwards.append(token.text)
            continue
        if not left and token.code != "0":
            backwards.append(" " * (token.code == "?"))
            continue
        for _ in range(max(len(left), 1) if at == first else 1):
            backwards.append((left.pop() if left else "0") + "," * (grouped and count > 0 and count % 3 == 0))
            count += 1
    return "".join(reversed(backwards))


def _decimals(digits: str, tokens: list[_Token]) -> str:
    left = iter(digits)
    padding = {"0": "0", "#": "", "?": " "}
    return "".join(next(left, padding[token.code]) if token.code in _DIGITS else token.text for token in tokens)


def _scientific(size: decimal.Decimal, tokens: list[_Token]) -> str:
    at = next(at for at, token in enumerate(tokens) if token.code in ("e+", "e-"))
    pattern = "".join(token.code for token in tokens[:at] if token.code in (*_DIGITS, "."))
    whole, _, decimals = pattern.partition(".")
    step = max(len(whole), 1)  # the exponent is a multiple of this
    exponent = size.adjusted() // step * step if size else 0
    if decimal.Decimal(f"{size.scaleb(-exponent):.{len(decimals)}f}") >= 10**step:
        exponent += step
    sign = "-" if exponent < 0 else "+" * (tokens[at].code == "e+")
    power = _whole(str(abs(exponent)), tokens[at + 1 :], grouped=False)
    return _fixed(size.scaleb(-exponent), tokens[:at]) + tokens[at].text[0] + sign + power


def _fraction(size: decimal.Decimal, tokens: list[_Token]) -> str:
    above, _, below = "".join(token.text for token in tokens).partition("/")
    denominator = re.match(r"([1-9]\d*)|([0#?]*)", below)
    assert denominator is not None
    if denominator[1]:
        parts = int(denominator[1])
        count = int(f"{size * parts:.0f}")
    else:
        count, parts = Fraction(size).limit_denominator(10 ** max(len(denominator[2]), 1) - 1).as_integer_ratio()
    text = f"{count}/{parts}"
    if len(re.findall("[0#?]+", above)) > 1:  # with a whole part
        whole, count = divmod(count, parts)
        text = f"{whole or ''} {count}/{parts}".strip() if count else str(whole)
    return re.split("[0#?]", above)[0] + text + below[denominator.end() :]


# Dates and times


def _moment(value: Moment, tokens: list[_Token]) -> str:
    from openpyxl.utils.datetime import to_excel

    codes = [token.code for token in tokens]
    decimals = codes.count("0")
    serial = decimal.Decimal(f"{to_excel(value) * 86_400:.3f}")
    unit = decimal.Decimal(10) ** -min(decimals, 3)
    seconds = abs(serial).quantize(unit, context=_EXACT)
    if isinstance(value, datetime.date) and seconds // 86_400 > abs(serial) // 86_400:  # it stays within its day
        seconds -= unit
    day = value if isinstance(value, datetime.date) else datetime.date(1900, 1, 1)
    fraction = iter(f"{seconds % 1:.3f}"[2:])
    twelve_hours = "am/pm" in codes or "a/p" in codes
    pieces = ["-" * (serial < 0)]
    for at, (code, text) in enumerate(tokens):
        if code == "0":
            text = next(fraction, "0")
        elif code in ("am/pm", "a/p"):
            text = (text.upper() if code == "am/pm" else text).split("/")[seconds % 86_400 >= 43_200]
        elif code.startswith("["):
            text = f"{int(seconds) // _SECONDS[code[1]]:0{len(code) - 2}}"
        elif code.startswith("h"):
            hour = int(seconds) // 3600 % 24
            text = f"{(hour % 12 or 12) if twelve_hours else hour:0{min(len(code), 2)}}"
        elif code.startswith("s") or _is_minutes(codes, at):
            text = f"{int(seconds) // _SECONDS[code[0]] % 60:0{min(len(code), 2)}}"
        elif code.startswith(("y", "m", "d")):
            text = _of_the_date(day, code)
        pieces.append(text)
    return "".join(pieces).strip()


def _is_minutes(codes: list[str], at: int) -> bool:
    """As against months: it follows hours, or comes before seconds."""

    def nearest(others: list[str]) -> str:
        return next((code.lstrip("[")[0] for code in others if re.fullmatch(r"\[?[ymdhs]+\]?", code)), "")

    return codes[at] in ("m", "mm") and (nearest(codes[:at][::-1]) == "h" or nearest(codes[at + 1 :]) == "s")


def _of_the_date(day: datetime.date, code: str) -> str:
    if code[0] == "y":
        return f"{day.year % 100:02}" if len(code) <= 2 else str(day.year)
    if len(code) <= 2:
        return f"{day.month if code[0] == 'm' else day.day:0{len(code)}}"
    name = day.strftime("%B" if code[0] == "m" else "%A")
    return name[: {"mmm": 3, "ddd": 3, "mmmmm": 1}.get(code)]
