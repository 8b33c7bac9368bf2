"""Scoring a saved model, or bicubic, on a folder."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

from cycletrain.data import checks
from cycletrain.data.folders import find_images, unused_lr
from cycletrain.data.survey import survey
from cycletrain.errors import Refusal, refuse_all
from cycletrain.evaluation.blank import WithoutBlanks
from cycletrain.evaluation.outputs import bicubic_output, upscale
from cycletrain.evaluation.pairs import Pairs
from cycletrain.evaluation.perceptual import PerceptualScores
from cycletrain.evaluation.protocol import at_8_bits, rgb_scores, score, size_problems
from cycletrain.inference.opening import OpenedModel


def evaluate(
    opened: OpenedModel, hr_dir: Path, lr_dir: Path | None, perceptual: PerceptualScores | None = None
) -> dict[str, dict[str, float]]:
    """Each image's scores, by name. Blank images are left out."""
    perceptual = perceptual or PerceptualScores()
    generator, scale = opened.network("generator") if opened.saved else None, opened.scale
    if scale == 1 and lr_dir is None:
        raise Refusal("At scale 1 the inputs cannot be made from the true images. Name them with --lr.")
    problems: list[str] = []
    sources = find_images(hr_dir, lr_dir, scale, problems)
    problems += unused_lr(hr_dir, lr_dir, "--lr ")
    facts = survey(sources, problems)
    problems += checks.wrong_encodings(sources, facts)
    if unrelated := checks.unrelated_pairs(sources, facts):
        problems.append(checks.describe_mismatches(unrelated, len(sources)))
    refuse_all("The data", problems + (size_problems(sources, scale) or perceptual.size_problems(sources)))
    checks.warn(checks.doubts([sources], facts))
    pairs = Pairs(sources, lambda each, _: at_8_bits(each.pair(scale), scale, bicubic=lr_dir is None))
    scores = {}
    for pair in WithoutBlanks(pairs, scale).with_progress("Scoring"):
        if generator is None:
            output = bicubic_output(pair.lr, scale)
        else:
            output = upscale(generator, pair, opened.saved["generator"].color)
        scores[pair.name] = (
            score(output, pair.hr, scale)._asdict()
            | rgb_scores(output, pair.hr, scale)
            | perceptual(output, pair)
        )
    return scores


def means(scores: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    return {key: fmean(each[key] for each in scores.values()) for key in next(iter(scores.values()))}
