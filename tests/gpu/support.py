"""Small runs for a device on which every operation costs Python's time."""

from tests.support import needed_folders

SMALL = ("scale=2", "generator.width=8", "generator.depth=1")
# One network and one cheap term.
LEAN = (
    *SMALL,
    "color=luma",
    "recipe=supervised",
    "losses.generator.dssim.weight=0",
    "losses.generator.charbonnier.weight=0",
)
OVERFLOWS = "+losses.generator.own.loss={_target_:tests.plugins.OverflowOnDevice,at:[6,9]}"
MUON = "optim.generator.optimizer._target_=cycletrain.engine.muon.Muon"


def small(recipe, photos):
    words = [f"recipe={recipe}", *SMALL]
    if recipe in ("cycle", "round_trip", "dual", "cyclegan"):
        words += ["degenerator.width=8", "degenerator.depth=1"]
    if recipe == "cyclegan":
        words += ["scale=1", "recipe.history=12"]
    if recipe in ("adversarial", "unpaired", "cyclegan"):
        words += ["critic.width=4", "critic.depth=1"]
    if recipe == "texture":
        words.append("critic.width=4")
    return [*words, *needed_folders(words, photos)]


def own_term(name, home="tests.gpu.plugins"):
    return f"+losses.generator.own.loss._target_={home}.{name}"


def warnings_in(said):
    """Those about devices and paths."""
    lines = [line.partition("warning: ")[2] for line in said.splitlines()]
    return [
        line for line in lines if line.startswith(("The step", "The measurement", "The terms'", "Running"))
    ]
