"""Working out, from the names and sizes alone, how a dataset names the LR partner of an HR file."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import cache
from itertools import chain, islice
from typing import NamedTuple

_TOKENS = re.compile(r"\d+|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|.", re.S)
_SAYS_HR = re.compile(r"(?i)hr|gt|(?<![a-z])(h|hq|sharp|clean|target|orig\w*)(?![a-z])")
SAYS_LR = re.compile(r"(?i:(?<![a-z])(lr|lq|bic|blur|noisy|input))|LR|LQ")
# These name a side only where the sizes differ too.
_SAYS_SMALLER = re.compile(r"(?i)x\d|\dx|(?<![a-z])(l|low\w*|small|down\w*|high\w*)(?![a-z])")
_NEAREST, _MOST_COMPARED, _MOST_TRIED = 12, 300, 5000
_MOST_STARS = 3


class Rule(NamedTuple):
    """What stands around the parts that the two names share."""

    hr: tuple[str, ...]
    lr: tuple[str, ...]

    def __str__(self) -> str:
        return f"{'*'.join(self.hr)} with {'*'.join(self.lr)}"

    def partner(self, name: str) -> str | None:
        if (found := _pattern(self.hr).fullmatch(name)) is None:
            return None
        return "".join(map(str.__add__, self.lr, (*found.groups(), "")))

    def is_lr(self, name: str) -> bool:
        return _pattern(self.lr).fullmatch(name) is not None

    def applied(self, names: Iterable[str], fits: Callable[[str, str], bool]) -> dict[str, str]:
        return {name: lr for name in names if (lr := self.partner(name)) is not None and fits(name, lr)}

    @property
    def says_hr(self) -> bool:
        return _count(_SAYS_HR, self.hr) > _count(_SAYS_HR, self.lr) and not self._says_the_reverse

    @property
    def says_which(self) -> bool:
        """Whether the names themselves tell HR from LR."""
        return self.says_hr or _count(SAYS_LR, self.lr) > _count(SAYS_LR, self.hr)

    @property
    def says_smaller(self) -> bool:
        return _count(_SAYS_SMALLER, self.hr + self.lr) > 0

    @property
    def _says_the_reverse(self) -> bool:
        return _count(SAYS_LR, self.hr) > _count(SAYS_LR, self.lr)


def _count(pattern: re.Pattern[str], texts: Iterable[str]) -> int:
    return sum(len(pattern.findall(text)) for text in texts)


def find_rules(
    hr: Sequence[str],
    lr: Sequence[str],
    fits: Callable[[str, str], bool],
    accepts: Callable[[Rule], bool] = bool,
) -> dict[Rule, dict[str, str]]:
    """Each way of pairing, with its pairs, most first. `fits` says if that LR name exists and would do."""
    tried = hr[:: len(hr) // _MOST_TRIED + 1]
    counts = Counter(token for name in tried for token in set(_words(name)))
    tagged = [name for name in tried if _SAYS_HR.search(name) and not SAYS_LR.search(name)]
    samples = dict.fromkeys([*hr[:8], *tagged[:: len(tagged) // 8 + 1], *hr[:: len(hr) // 4 + 1], hr[-1]])
    candidates = {
        rule
        for name in samples
        for other in _nearest(name, lr, counts, fits)
        for rule in _rules_between(name, other)
        if rule.partner(name) == other and accepts(rule)
    }
    some = list(dict.fromkeys([*samples, *hr[:64], *hr[:: len(hr) // 64 + 1]]))
    hits = {rule: len(rule.applied(some, fits)) for rule in candidates}
    # Of rules that make the same pairs, the one that spells out most reads best.
    order = sorted(hits, key=lambda rule: (-hits[rule], len(rule.hr), -len("".join(rule.hr)), rule))
    found: dict[Rule, dict[str, str]] = {}
    for rule in (each for each in order if 2 * hits[each] > hits[order[0]]):
        pairs = rule.applied(hr, fits)
        if not _is_chance(rule, len(pairs)) and not any(
            pairs.items() <= each.items() for each in found.values()
        ):
            found[rule] = pairs
    return dict(sorted(found.items(), key=lambda item: -len(item[1])))


def _is_chance(rule: Rule, pairs: int) -> bool:
    """As when frame 11 would pair with frame 12."""
    differing = set(_words("/".join(rule.hr))) ^ set(_words("/".join(rule.lr)))
    return pairs < 3 and bool(differing) and all(map(str.isdigit, differing)) and not rule.says_smaller


@cache
def _pattern(around: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("(.+)".join(map(re.escape, around)), re.S)


def _words(name: str) -> list[str]:
    return [token for token in _TOKENS.findall(name) if token.isalnum()]


def _nearest(
    name: str, lr: Sequence[str], counts: Counter[str], fits: Callable[[str, str], bool]
) -> list[str]:
    """Of those that have one of the two rarest words that it shares with any."""
    words = sorted(set(_words(name)), key=lambda word: (counts[word], word))
    found = ((word, [each for each in lr if word in each and fits(name, each)]) for word in words)
    rarest = dict(islice((pair for pair in found if pair[1]), 2))
    having = dict.fromkeys(chain(*rarest.values()))
    whole = sorted(having, key=lambda each: (not set(rarest) <= set(_words(each)), len(each)))
    likest = sorted(whole[:_MOST_COMPARED], key=lambda each: -SequenceMatcher(None, name, each).ratio())
    # Its neighbours in a numbered series look more like it than its partner does.
    numbers = set(filter(str.isdigit, _words(name.rpartition("/")[2])))
    return [*likest[:_NEAREST], *[each for each in likest if numbers <= set(_words(each))][:_NEAREST]]


def _rules_between(hr: str, lr: str) -> Iterator[Rule]:
    if lr.startswith(hr):
        yield Rule(("", ""), ("", lr[len(hr) :]))
    if lr.endswith(hr):
        yield Rule(("", ""), (lr[: -len(hr)], ""))
    ours, theirs = _TOKENS.findall(hr), _TOKENS.findall(lr)
    blocks = SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
    shared = [block for block in (_trimmed(*each, ours) for each in blocks) if block[2]]
    for chosen in (shared, *([each] for each in shared)):
        if 0 < len(chosen) <= _MOST_STARS:
            yield _around(chosen, ours, theirs)
            *first, (a, b, size) = chosen
            for shorter in range(max(size - 3, 1), size):  # So that it reads *_x4, and not *4.
                yield _around([*first, (a, b, shorter)], ours, theirs)


def _trimmed(a: int, b: int, size: int, tokens: list[str]) -> tuple[int, int, int]:
    while size and not tokens[a].isalnum():
        a, b, size = a + 1, b + 1, size - 1
    while size and not tokens[a + size - 1].isalnum():
        size -= 1
    return a, b, size


def _around(blocks: list[tuple[int, int, int]], ours: list[str], theirs: list[str]) -> Rule:
    def between(tokens: list[str], side: int) -> tuple[str, ...]:
        ends = [0, *(block[side] + block[2] for block in blocks)]
        starts = [*(block[side] for block in blocks), len(tokens)]
        return tuple("".join(tokens[end:start]) for end, start in zip(ends, starts, strict=True))

    return Rule(between(ours, 0), between(theirs, 1))
