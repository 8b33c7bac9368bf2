"""Which LR file belongs to which HR file, and which files of one folder are which."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from cycletrain.data.locations import LeftOut, Located, Side
from cycletrain.data.rules import SAYS_LR, Rule, find_rules
from cycletrain.images.archive import File
from cycletrain.scales import SCALES

Size: TypeAlias = tuple[int, int]

# DIV2K names the LR of 0001.png 0001x4.png.
_SCALE_SUFFIX = re.compile(r"(?P<stem>.+?)_?[xX](?P<scale>\d)")
_SHRINKING = [scale for scale in SCALES if scale > 1]
_MOST_VERSIONS = 8


@dataclass
class Pairing:
    partners: dict[str, File] = field(default_factory=dict)
    """By the HR file's name."""
    rule: str = ""
    problems: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)


def fits(hr: Size, lr: Size, scale: int) -> bool:
    """Whether LR's sides are HR's over the scale, rounded down or up."""
    return all(side // scale <= small <= -(-side // scale) for side, small in zip(hr, lr, strict=True))


def pair_up(hr: Located, lr: Located, sizes: Mapping[File, Size], scale: int) -> Pairing:
    plain, mixed = _by_stem(hr, lr, scale), not set(hr.files.values()).isdisjoint(lr.files.values())
    if not plain.problems and not mixed:
        return plain

    def exists(name: str, other: str) -> bool:
        return other in lr.files and lr.files[other] != hr.files[name]

    def has_the_size(name: str, other: str) -> bool:
        large, small = sizes.get(hr.files[name]), exists(name, other) and sizes.get(lr.files[other])
        return bool(large and small and fits(large, small, scale))

    names = list(hr.files), list(lr.files)
    # Among the same files, only the names or the sizes can say which is which.
    named = (lambda rule: rule.says_which) if mixed else bool
    any_size = find_rules(*names, exists, named)
    rules = find_rules(*names, has_the_size, named if scale == 1 else bool) or any_size
    most = max(map(len, rules.values()), default=0)
    best = [rule for rule, pairs in rules.items() if len(pairs) == most]
    if mixed:
        best = [each for each in best if each.says_hr] or [each for each in best if not any(each.hr)] or best
        # Where each scale has a folder, a file's partner lies beside it.
        best = [each for each in best if _is_beside(*next(iter(rules[each].items())))] or best
    by_stem = {name for name, file in plain.partners.items() if file != hr.files[name]}
    if not best or most < len(by_stem) or (not mixed and 2 * most < min(map(len, names))):
        if mixed and scale > 1:
            return Pairing(problems=[f"{_no_rule(hr, lr)} Or leave the LR out, to have it made by bicubic."])
        if mixed:
            plain.doubts.append(_no_rule(hr, lr))
        return plain
    if len(best) > 1:
        return Pairing(problems=[_two_rules(hr, lr, {rule: rules[rule] for rule in best[:2]})])
    if not mixed and most == len(by_stem) and len(any_size) < 2:
        return plain
    return _by_rule(best[0], hr, lr, [*any_size, *rules], mixed)


def _by_stem(hr: Located, lr: Located, scale: int) -> Pairing:
    found, other_scales, spare = Pairing(), dict[str, File](), []
    for lr_stem, file in lr.files.items():
        stem, suffixed = lr_stem, _SCALE_SUFFIX.fullmatch(lr_stem)
        if stem not in hr.files and suffixed and suffixed["stem"] in hr.files:
            stem = suffixed["stem"]
            if int(suffixed["scale"]) != scale:
                other_scales[stem] = file
                continue
        if stem not in hr.files:
            spare.append(file)
        elif (first := found.partners.setdefault(stem, file)) != file:
            found.problems.append(f"{hr.files[stem]} has two LR partners, {first} and {file}. Remove one.")
        elif not found.rule:
            found.rule = "as listed" if lr.names_pairs else f"* with *{lr_stem[len(stem) :]}"
    _without_hr(found, spare, hr, lr)
    for stem, file in hr.files.items():
        if stem not in found.partners:
            hint = f" {other_scales[stem].name} is not for scale {scale}." if stem in other_scales else ""
            found.problems.append(f"{file} has no LR partner in {lr.place}.{hint}")
    _leave_out(found, lr, "LR files of other scales", list(other_scales.values()), matters=False)
    return found


def _by_rule(rule: Rule, hr: Located, lr: Located, others: list[Rule], mixed: bool) -> Pairing:
    pairs = rule.applied(hr.files, lambda name, other: lr.files.get(other, hr.files[name]) != hr.files[name])
    found = Pairing({name: lr.files[other] for name, other in pairs.items()}, str(rule))
    versions = {lr.files.get(other.partner(name) or "") for other in others for name in pairs}
    used = {*found.partners.values(), *(hr.files[name] for name in pairs)}
    rest = {name: file for name, file in lr.files.items() if file not in used}
    _leave_out(found, lr, "other versions of its images", [f for f in rest.values() if f in versions], False)
    alone = [file for name, file in rest.items() if file not in versions and (not mixed or rule.is_lr(name))]
    _without_hr(found, alone, hr, lr)
    # Such as those of another scale.
    paired = {name for other in others if mixed for name in hr.files if other.partner(name) in lr.files}
    unknown, placed = [], {*used, *versions, *alone}
    for name, file in hr.files.items():
        if file not in placed and (not mixed or rule.partner(name)) and name not in paired:
            found.problems.append(f"{file} has no LR partner in {lr.place}, by the rule {rule}.")
        elif file not in placed:
            unknown.append(file)
    _leave_out(found, hr, f"images that do not follow the rule {rule}", unknown, matters=True)
    return found


def _without_hr(found: Pairing, files: list[File], hr: Located, lr: Located) -> None:
    if hr.is_selection:
        _leave_out(found, lr, f"images that have no HR partner in {hr.place}", files, matters=False)
    else:
        found.problems += [f"{file} has no HR partner in {hr.place}." for file in files]


def _leave_out(found: Pairing, of: Located, why: str, files: list[File], matters: bool) -> None:
    if files:
        found.left_out.append(LeftOut.of(of.place, why, files, matters=matters))


def _is_beside(name: str, other: str) -> bool:
    return name.rpartition("/")[0] == other.rpartition("/")[0]


def _no_rule(hr: Located, lr: Located) -> str:
    return (
        f"{hr.place} and {lr.place} are the same files, and no rule tells HR from LR, so each is its own "
        "partner. Name each side with a glob of its own."
    )


def _two_rules(hr: Located, lr: Located, rules: dict[Rule, dict[str, str]]) -> str:
    examples = [(rule, *next(iter(pairs.items()))) for rule, pairs in rules.items()]
    shown = (f"{rule} ({hr.files[name].name} with {lr.files[other].name})" for rule, name, other in examples)
    rule, name, _ = examples[0]
    deep = "**/" * ("/" in name and not rule.hr[0])
    sides = (hr, rule.hr), (lr, rule.lr)
    globs = " and ".join(f"'{each.place}/{deep}{'*'.join(around)}.*'" for each, around in sides)
    both = ", and ".join(shown)
    return f"Two rules pair {hr.place} with {lr.place}: {both}. Choose with globs, as in {globs}."


def one_side(found: Located, sizes: Mapping[File, Size], side: Side) -> tuple[Located, list[str]]:
    """Without the other side's files, where one place holds both. The list is of doubts."""
    left = {name: sizes[file] for name, file in found.files.items() if file in sizes}

    def is_smaller(name: str, other: str) -> bool:
        small, large = left.get(other), left[name]
        return small is not None and small != large and any(fits(large, small, each) for each in _SHRINKING)

    def is_alike(name: str, other: str) -> bool:
        return other != name and left.get(other) == left[name]

    def search(test: Callable[[str, str], bool], accepts: Callable[[Rule], bool]) -> list[dict[str, str]]:
        return list(find_rules(list(left), list(left), test, accepts).values()) if left else []

    versions, varied = set[str](), len(set(left.values())) > 1
    named = any(map(SAYS_LR.search, left))
    for _ in range(_MOST_VERSIONS):
        rules = search(is_smaller, lambda rule: rule.says_which or rule.says_smaller) if varied else []
        rules += search(is_alike, lambda rule: rule.says_which) if named or versions else []
        if not rules:
            break
        versions.update(other for pairs in rules for other in pairs.values())
        left = {name: size for name, size in left.items() if name not in versions}

    if side == "lr":
        kept = {name for name in versions if SAYS_LR.search(name)} or versions or set(found.files)
        why, advice, doubts = "HR and other versions of its images", "", []
    else:
        kept = found.files.keys() - versions
        why, advice = "LR and other versions of its images", "To use them, name it as the LR as well."
        smaller = search(is_smaller, bool)[:1] if varied else []
        odd = [name for name in left if SAYS_LR.search(name)]
        odd = odd if len(odd) < len(left) and (versions or len(odd) >= len(left) / 4) else []
        odd = odd or [name for pairs in smaller if 4 * len(pairs) >= len(left) for name in pairs.values()]
        doubts = [
            f"{len(odd)} of the images in {found.place}, such as {found.files[name]}, look like LR by their "
            "names or sizes, and are used as HR. A glob can leave them out."
            for name in odd[:1]
        ]
    if dropped := [file for name, file in found.files.items() if name not in kept]:
        chosen = {name: file for name, file in found.files.items() if name in kept}
        found = replace(
            found, files=chosen, left_out=[*found.left_out, LeftOut.of(found.place, why, dropped, advice)]
        )
    return found, doubts
