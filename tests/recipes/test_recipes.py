import copy
from functools import partial

import hydra
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins import MixedPrecision, Precision
from omegaconf import OmegaConf
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.amp import GradScaler

from cycletrain.data.augment import bicubic_variants
from cycletrain.data.demo import demo_pairs
from cycletrain.data.patches import PatchSampler
from cycletrain.recipes import Pair
from cycletrain.runs.assemble import assemble_recipe
from cycletrain.runs.compose import CONF_DIR
from cycletrain.runs.settings import check_settings
from tests.recipes import reference
from tests.support import photo

pytestmark = pytest.mark.filterwarnings("ignore")

STEPS = 8
RECIPES = ["cycle", "supervised", "dual"]
OWNERS = [(name, owner) for name in RECIPES for owner in reference.LOSSES[name]]
ADAM = {"generator": 2e-3, "degenerator": 5e-4}
SGD = {"generator": 0.02, "degenerator": 0.005}


def make_recipe(name, rates, *overrides):
    """From the shipped config, so that its weights are checked too."""
    words = [f"recipe={name}", f"steps={STEPS}", "scale=2", "patch_size=12", "batch_size=4", "max_norm=null"]
    words += ["generator.width=8", "generator.depth=1", "degenerator.width=8", "degenerator.depth=1"]
    for network, rate in rates.items():
        words += [f"optim.{network}.learning_rate={rate}", f"optim.{network}.schedule.warmup=0"]
        if rates is SGD:
            words.append(f"optim.{network}.optimizer._target_=torch.optim.SGD")
    with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        config = OmegaConf.to_container(hydra.compose("train", [*words, *overrides]), resolve=True)
    return assemble_recipe(check_settings(config), {})


def make_sampler(device="cpu"):
    variants = bicubic_variants(demo_pairs(("chelsea.png",), 2), 2, [1], turn=False)
    options = {"patch_size": 12, "batch_size": 4, "flip": True, "seed": 0}
    return PatchSampler(variants, scale=2, color="luma", device=torch.device(device), **options)


@pytest.fixture(scope="module")
def batches():
    return list(map(make_sampler().batch, range(STEPS)))


def fit(recipe, batches, plugin=None, device="cpu", callbacks=None):
    trainer = Trainer(
        accelerator=torch.device(device).type,
        devices=1,
        max_steps=len(batches),
        plugins=plugin,
        callbacks=callbacks,
        barebones=callbacks is None,
        **({} if callbacks is None else {"logger": False, "enable_checkpointing": False}),
    )
    trainer.fit(recipe, iter(batches))
    assert trainer.global_step == len(batches)


def networks_of(recipe):
    return {name: learner.network for name, learner in recipe.learners.items()}


def errors(start, trained, expected):
    """For each network, its distance from the reference over the distance that the reference moved."""

    def flat(network):
        return torch.cat([parameter.detach().cpu().double().flatten() for parameter in network.parameters()])

    return [
        float((flat(trained[name]) - flat(true)).norm() / (flat(true) - flat(start[name])).norm())
        for name, true in expected.items()
    ]


class ScaledOnly(Precision):
    """A loss scale without half precision, so that the comparison can be exact."""

    def __init__(self, scaler):
        self.scaler = scaler


class Overflow(Callback):
    """Makes one network's gradient infinite at chosen steps, and notes the scale after every step."""

    def __init__(self, network, steps):
        self.steps, self.scales, self.factor = steps, [], 1.0
        next(network.parameters()).register_hook(lambda grad: grad * self.factor)

    def on_train_batch_start(self, trainer, *_):
        self.factor = torch.inf if trainer.global_step in self.steps else 1.0

    def on_train_batch_end(self, trainer, *_):
        self.scales.append(trainer.precision_plugin.scaler.get_scale())


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize(("max_norm", "accumulate"), [(None, 1), (0.02, 1), (0.02, 2)])
def test_weights_match_the_plain_loop(device, batches, name, max_norm, accumulate):
    recipe = make_recipe(name, ADAM, f"max_norm={max_norm or 'null'}", f"accumulate={accumulate}").double()
    start = copy.deepcopy(networks_of(recipe))
    expected, _ = reference.train(name, start, batches, torch.optim.Adam, ADAM, max_norm)
    fit(recipe, [Pair(lr.double(), hr.double()) for lr, hr in batches], device=device)
    assert max(errors(start, networks_of(recipe), expected)) < 1e-7


@pytest.mark.parametrize(("name", "owner"), OWNERS)
@pytest.mark.parametrize("rates", [ADAM, SGD], ids=["adam", "sgd"])
def test_weights_match_under_a_scale_that_grows_and_overflows(batches, name, owner, rates):
    """SGD is here because Adam would hide a gradient that is wrong by a constant factor."""
    recipe = make_recipe(name, rates, "ema_decay=0.3").double()
    start = copy.deepcopy(networks_of(recipe))
    kind = torch.optim.SGD if rates is SGD else torch.optim.Adam
    expected, history = reference.train(name, start, batches, kind, rates, None, skip={2, 5})
    overflow = Overflow(getattr(recipe, owner), {2, 5})
    scaler = GradScaler("cpu", init_scale=16.0, growth_interval=2)
    fit(
        recipe,
        [Pair(lr.double(), hr.double()) for lr, hr in batches],
        ScaledOnly(scaler),
        callbacks=[overflow],
    )

    assert overflow.scales == [16, 32, 16, 16, 32, 16, 16, 32]
    assert recipe.skipped_steps == 2
    assert max(errors(start, networks_of(recipe), expected)) < 1e-7
    average = start["generator"].state_dict()
    for count, state in enumerate(history):
        decay = min(0.3, (1 + count) / (10 + count))
        average = {key: decay * average[key] + (1 - decay) * state[key] for key in state}
    torch.testing.assert_close(recipe.results()["generator"].state_dict(), average, rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 2e-3), ("bf16-mixed", 0.1), ("16-mixed", 0.03)]
)
def test_real_precisions_stay_near_the_plain_loop(device, batches, name, precision, tolerance):
    """In fp16 the scale grows so fast that it overflows of itself, and those steps are left out."""
    recipe = make_recipe(name, SGD)
    start = copy.deepcopy(networks_of(recipe))
    scaler = GradScaler(device.type, 4096.0, 64.0, 1 / 64, 2) if precision == "16-mixed" else None
    skipped = []

    class NoteSkips(Callback):
        def on_train_batch_end(self, trainer, *_):
            if recipe.skipped_steps > len(skipped):
                skipped.append(trainer.global_step - 1)

    plugin = None if precision == "fp32" else MixedPrecision(precision, device.type, scaler)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        fit(recipe, batches, plugin, device, [NoteSkips()])
    assert 0 < len(skipped) < STEPS / 2 if scaler else not skipped
    expected, _ = reference.train(name, start, batches, torch.optim.SGD, SGD, None, skipped)
    assert max(errors(start, networks_of(recipe), expected)) < tolerance


def test_logged_values_are_those_of_the_definition(batches):
    recipe = make_recipe("cycle", ADAM, "accumulate=2")
    G, D = (copy.deepcopy(network).double() for network in networks_of(recipe).values())
    lr, hr = (images.double() for images in batches[0])
    fit(recipe, batches[:1])
    logged = {name: count.mean for name, count in recipe.tally.take().items()}
    expected = {
        "generator/loss": reference.LOSSES["cycle"]["generator"](G, D, lr, hr),
        "generator/ssim": reference.ssim(G(D(hr)), hr),
        "generator/cycle": reference.l1(D(G(D(hr))), lr),
        "generator/psnr": (-10 * (G(D(hr)) - hr).square().mean((1, 2, 3)).log10()).mean(),
        "degenerator/loss": reference.LOSSES["cycle"]["degenerator"](G, D, lr, hr),
        "degenerator/ssim": reference.ssim(D(hr), lr),
        "degenerator/identity": reference.l1(D(hr), lr),
    }
    for name, value in expected.items():
        assert logged[name] == pytest.approx(value.item(), rel=1e-3), name


def test_the_cycle_step_handles_a_1280_pixel_image():
    tiled = torch.from_numpy(photo("camera")).repeat(3, 3)[None, None, :1280, :1280] / 255
    sizes = [
        "scale=4",
        "generator.width=32",
        "generator.depth=4",
        "degenerator.width=32",
        "degenerator.depth=2",
    ]
    recipe = make_recipe("cycle", ADAM, *sizes)
    start = copy.deepcopy(networks_of(recipe))
    fit(recipe, [Pair(F.avg_pool2d(tiled, 4), tiled)])
    assert recipe.skipped_steps == 0
    for name, network in networks_of(recipe).items():
        for after, before in zip(network.parameters(), start[name].parameters(), strict=True):
            assert after.isfinite().all()
            assert not after.equal(before)


def step_by_hand(recipe, sampler, step):
    recipe.on_train_batch_start()
    recipe.training_step(sampler.batch(step))


def attach(recipe, device):
    plugin = MixedPrecision("16-mixed", device, GradScaler(device))
    recipe.to(device).trainer = Trainer(accelerator=device, devices=1, plugins=plugin, barebones=True)
    recipe.configure_optimizers()
    return partial(torch.autocast, device, torch.float16, cache_enabled=False)


@pytest.mark.parametrize("name", RECIPES)
def test_a_whole_step_reads_no_value_back(name):
    """Fake tensors hold no values, so reading one raises."""
    recipe, sampler = make_recipe(name, ADAM, "ema_decay=0.9", "max_norm=1", "accumulate=2"), make_sampler()
    autocast = attach(recipe, "cpu")
    with FakeTensorMode(allow_non_fake_inputs=True), autocast():
        step_by_hand(recipe, sampler, 0)
    assert tuple(f"{owner}/grad_norm" for owner in recipe.learners) in recipe.tally.state_dict()


@pytest.mark.gpu
@pytest.mark.parametrize("name", RECIPES)
def test_a_whole_step_never_waits_for_the_gpu(name):
    recipe, sampler = make_recipe(name, ADAM, "ema_decay=0.9", "max_norm=1"), make_sampler("cuda")
    with attach(recipe, "cuda")():
        step_by_hand(recipe, sampler, 0)
        torch.cuda.set_sync_debug_mode("error")
        try:
            step_by_hand(recipe, sampler, 1)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert recipe.tally.take()["generator/loss"].seen == 2
