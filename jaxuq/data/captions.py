"""Which statistics a heading or a caption names, as in "Cmax, geometric mean (CV%)"."""

import re
from functools import lru_cache
from typing import NamedTuple

from jaxuq.data.headings import COUNT
from jaxuq.data.table import without_unit

CENTRES = ("mean", "geometric mean", "median")
# A cell of one of these holds two numbers, though a confidence interval may be one half-width.
PAIRS = ("CI", "IQR", "range")

# In these patterns a space stands for any punctuation, or for none.
_GEO = "(geo(m|metric)? |g)"
_MEAN, _CV = "(means?|average|avg)", "(cvs?|rsd|coef(ficients?|f)? (of )?var(iation)?)"
_SD = "(s ds?|std|st dev|std dev(iation)?|standard deviations?)"
_OF_MEAN, _LEVEL = "( (of )?(the )?mean)?", "( (80|90|95|99))?"
_CI = "(c is?|conf(idence)?( (int|intervals?|limits?|bounds?))?)"
_PERCENTILE = "(th)? (percentiles?|centiles?|pctl)"


def _limit(words: str, short: str) -> str:
    side = f"({words})( (limit|bound))?"
    return (
        f"{_LEVEL} ({_CI}{_LEVEL} {side}|{side}( of)?{_LEVEL} ({_CI}|cl)|{short}){_LEVEL}{_OF_MEAN}"
    )


# Where several match, the earliest wins.
_WORDS = {
    "geometric CV": f"{_GEO} {_CV}|{_CV} {_GEO}mean",
    "geometric SD": f"{_GEO}{_SD}( factor)?",
    "geometric mean": f"{_GEO}{_MEAN}|gm(?![-/]\\w)",
    "lower limit": _limit("lower|low|lo|lwr", "lcl|lci|lclm"),
    "upper limit": _limit("upper|high|hi|upr", "ucl|uci|uclm"),
    "SEM": f"s e m|(se|std err(or)?|standard errors?){_OF_MEAN}",
    "mean": f"(arith(metic)? )?{_MEAN}",
    "SD": _SD,
    "IQR": "iqr|inter quartile( ranges?)?|quartiles|q1 (to )?q3|p25 p75|"
    f"25(th)? (to |and )?75({_PERCENTILE})?",
    "Q1": f"q1|[pq]25|(lower|first|1st) quartile|25{_PERCENTILE}",
    "Q3": f"q3|[pq]75|(upper|third|3rd) quartile|75{_PERCENTILE}",
    "median": "medians?",
    "CV": _CV,
    "CI": f"{_LEVEL} {_CI}{_LEVEL}",
    "range": "ranges?|min(imum)? (to )?max(imum)?",
}
# These are too common to be trusted in a caption, and name a statistic only in a heading.
_IN_HEADINGS = {
    "lower limit": f"{_LEVEL} (lower|low|lwr)( (limit|bound))?{_LEVEL}",
    "upper limit": f"{_LEVEL} (upper|high|upr)( (limit|bound))?{_LEVEL}",
    "n": COUNT.replace("_", " "),
}
_AS_PERCENTILES = {"25%": "Q1", "50%": "median", "75%": "Q3"}
_LONGEST = 500


def _compiled(pattern: str) -> str:
    return "(?:" + pattern.replace(" ", r"[\W_]{0,4}") + ")"


_PATTERNS = [(kind, _compiled(words)) for kind, words in (*_WORDS.items(), *_IN_HEADINGS.items())]


class Statistic(NamedTuple):
    """What a column holds, of the observable `stem`. `level` is a confidence level."""

    kind: str
    stem: str = ""
    level: float | None = None


class Caption(NamedTuple):
    """What some text says of the numbers. None is for what it leaves open, or says two ways."""

    centre: str | None = None
    spread: str | None = None
    level: float | None = None
    n: int | None = None
    percent: bool = False

    def before(self, other: "Caption") -> "Caption":
        """This, and `other` for what this leaves open."""
        return Caption._make(a or b for a, b in zip(self, other, strict=True))


@lru_cache(maxsize=4096)
def statistic_in(heading: str) -> Statistic | None:
    """For a heading such as SD, cy5_mean or "Q1 of cy5"."""
    if heading in _AS_PERCENTILES:
        return Statistic(_AS_PERCENTILES[heading])
    texts = heading[:_LONGEST], without_unit(heading[:_LONGEST])
    forms = [
        (texts, [r"[\W_]*{}[\W_]*"]),
        (texts[1:], [r"(?P<stem>.+?)[ _.,%]+{}[ %]*", r"{}[ _.%]+(of )?(?P<stem>.+)"]),
        (texts[:1], [r"(?P<stem>.+?)[ _.,]*[(\[]{}[ %]*[)\]]"]),
    ]
    for texts, templates in forms:
        for text in texts:
            for kind, pattern in _PATTERNS:
                for template in templates:
                    if found := re.fullmatch(template.format(pattern), text, re.IGNORECASE):
                        stem = found.groupdict().get("stem", "")
                        return Statistic(kind, stem, _level_in(heading.replace(stem, "")))
    return None


def read_caption(text: str) -> Caption:
    kinds, rest = set(), text[:_LONGEST]
    for kind in _WORDS:
        rest, count = _word(kind).subn(" ", rest)
        kinds |= {kind} if count else set()
    centres, spreads = kinds & set(CENTRES), kinds - set(CENTRES)
    spreads = {"IQR"} if spreads == {"Q1", "Q3"} else spreads
    sizes = set(re.findall(r"(?<![^\W_])[nN] ?= ?(\d{1,9})(?!\d|[.,]\d| ?[-–] ?\d| to )", text))
    return Caption(
        centres.pop() if len(centres) == 1 else None,
        spreads.pop() if len(spreads) == 1 else None,
        _level_in(" ".join(found[0] for found in _word("CI").finditer(text[:_LONGEST]))),
        int(sizes.pop()) if len(sizes) == 1 else None,
        bool(re.search(r"(cv|variation)\W{0,3}(%|per ?cent)|%\W{0,2}g?cv", text, re.IGNORECASE)),
    )


def observable_in(heading: str, caption: Caption) -> str:
    """What is left of a heading without its unit, and the statistics that `caption` names."""
    for kind in _WORDS:
        heading = _word(kind).sub(" ", heading) if kind in caption[:2] else heading
    heading = re.sub(r"\([^()]*\)|\[[^\[\]]*\]|±|\+/?-|%", " ", heading)
    return " ".join(heading.split()).strip(" ,;:_.-–()[]")


def _word(kind: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![^\W_]){_compiled(_WORDS[kind])}(?![^\W_])", re.IGNORECASE)


def _level_in(text: str) -> float | None:
    levels = set(re.findall(r"(?<![\d.])(80|90|95|99)(?![\d.])", text))
    return int(levels.pop()) / 100 if len(levels) == 1 else None
