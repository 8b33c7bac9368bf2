"""CycleGAN against a plain float64 loop, in the order of the paper's own code: generators, then critics."""

import ast
import copy

import pytest
import torch

from cycletrain import recipes
from cycletrain.data.draws import Draws
from cycletrain.recipes import ImageHistory, Pair
from tests.gpu.support import small
from tests.recipes.test_recipes import errors, fit, networks_of, recipe_of
from tests.support import ROOT, assert_same_weights, photo_tensor, succeed, train

pytestmark = pytest.mark.filterwarnings("ignore")
STEPS, SLOTS = 8, 2


class PlainHistory:
    """Lists, with the recipe's own random numbers."""

    def __init__(self, name):
        self.name, self.kept = name, [[] for _ in range(4)]

    def __call__(self, fakes, step):
        draws, shown = Draws(0, step, torch.arange(4)).within("recipe").within(self.name), []
        for fake, kept, swap, slot in zip(
            fakes.detach(), self.kept, draws.uniform("swap"), draws.uniform("slot"), strict=True
        ):
            if len(kept) < SLOTS:
                kept.append(fake)
            elif swap < 0.5:
                fake, kept[int(slot * SLOTS)] = kept[int(slot * SLOTS)], fake
            shown.append(fake)
        return torch.stack(shown)


def plain_loop(networks, batches, gain):
    """`gain` turns the tones of x into those of y. None gives the paper's loop."""
    G, F, D_hr, D_lr = networks.values()
    translators = torch.optim.SGD([*G.parameters(), *F.parameters()], 0.01)
    critics = torch.optim.SGD([*D_hr.parameters(), *D_lr.parameters()], 0.01)
    past_hr, past_lr = PlainHistory("hr"), PlainHistory("lr")
    for step, (x, y) in enumerate(batches):
        fake_y, fake_x = G(x), F(y)
        loss = (D_hr(fake_y) - 1).square().mean() + (D_lr(fake_x) - 1).square().mean()
        loss += 10 * ((F(fake_y) - x).abs().mean() + (G(fake_x) - y).abs().mean())
        as_y, as_x = (x * gain, y / gain) if gain else (x, y)
        loss += 5 * ((G(as_x) - y).abs().mean() + (F(as_y) - x).abs().mean())
        if gain:
            loss += 10 * sum(each.mean((2, 3)).abs().mean() for each in (fake_y - as_y, fake_x - as_x))
        translators.zero_grad()
        loss.backward()
        translators.step()
        critics.zero_grad()
        for critic, fake, real in ((D_hr, past_hr(fake_y, step), y), (D_lr, past_lr(fake_x, step), x)):
            (0.5 * (critic(fake).square().mean() + (critic(real) - 1).square().mean())).backward()
        critics.step()
    return networks


@pytest.mark.parametrize(("accumulate", "gain"), [(1, None), (1, 0.8), (2, 0.8)])
def test_weights_match_the_plain_loop(photos, accumulate, gain):
    words = [
        *small("cyclegan", photos),
        "batch_size=4",
        f"recipe.history={4 * SLOTS}",
        f"accumulate={accumulate}",
    ]
    for name in recipes.CycleGAN.comparisons:
        words += [f"optim.{name}.optimizer._target_=torch.optim.SGD", f"~optim.{name}.optimizer.betas"]
        words += [f"optim.{name}.learning_rate=0.01", f"optim.{name}.schedule={{shape:constant,warmup:0}}"]
    words += [f"losses.{name}.tones.weight=0" for name in ("generator", "degenerator") if not gain]
    recipe = recipe_of([*words, "data.lr=null"]).double()
    if gain:
        knots = torch.linspace(0, 1, 33, dtype=torch.float64).expand(3, -1)
        recipe.tones.amount, recipe.tones.curves = 1, torch.stack([knots * gain, knots / gain])
    first, second = (photo_tensor(name, 16 * STEPS, torch.float64) for name in ("astronaut", "coffee"))
    batches = [
        Pair(
            *(
                torch.cat([each[..., :16, at : at + 16], each[..., 50:66, at : at + 16]])
                for each in (first, second)
            )
        )
        for at in range(0, 16 * STEPS, 16)
    ]
    start = copy.deepcopy(networks_of(recipe))
    expected = plain_loop(copy.deepcopy(start), batches, gain)
    fit(recipe, batches)
    assert max(errors(start, networks_of(recipe), expected)) < 1e-7


def test_it_resumes_exactly_with_its_history(tmp_path, photos):
    words = (*small("cyclegan", photos), "steps=9", "checkpoint_every=5")
    run, resumed = (train(tmp_path / name, photos, *words) for name in ("run", "resumed"))
    (resumed / "previous.ckpt").replace(resumed / "last.ckpt")
    succeed("train", f"resume={resumed}")
    assert_same_weights(resumed, run)


def test_an_overflow_stays_out_of_the_history():
    history, draws = ImageHistory(2), Draws(0, 0, torch.arange(2), batch_size=2)
    history(torch.tensor([[1.0], [torch.inf]]), draws)
    assert (history.counts.tolist(), history.images.flatten().tolist()) == ([1, 0], [1, 0])


def test_it_uses_the_public_api_alone_on_one_screen():
    source = (ROOT / "cycletrain/recipes/cyclegan.py").read_text()
    nodes = list(ast.walk(ast.parse(source)))
    assert {node.module for node in nodes if isinstance(node, ast.ImportFrom)} == {
        "cycletrain.recipes",
        "torch",
        "typing",
    }
    assert not [
        node.attr for node in nodes if isinstance(node, ast.Attribute) and node.attr[0] == "_" != node.attr[1]
    ]
    assert len(source.splitlines()) <= 65
