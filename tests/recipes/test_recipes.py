import copy
from functools import cache, partial

import hydra
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import MixedPrecision, Precision
from omegaconf import OmegaConf
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.amp import GradScaler

from cycletrain.config.defaults import CONF_DIR
from cycletrain.config.settings import check_settings
from cycletrain.data.augment import bicubic_variants, hr_variants
from cycletrain.data.batches import Batches
from cycletrain.data.demo import demo_pairs
from cycletrain.data.draws import Draws
from cycletrain.data.patches import PatchSampler
from cycletrain.data.pool import pool_in_memory
from cycletrain.recipes import Pair
from cycletrain.recipes.base.critic import critic_loss
from cycletrain.training.build.recipe import assemble_recipe
from cycletrain.training.build.start import Start
from tests.recipes import reference
from tests.support import photo

pytestmark = pytest.mark.filterwarnings("ignore")

STEPS = 8
ROLES = {
    "cycle": ["generator", "degenerator"],
    "round_trip": ["generator", "degenerator"],
    "supervised": ["generator"],
    "dual": ["generator", "degenerator"],
    "few_pairs": ["generator", "degenerator", "noise"],
    "adversarial": ["generator", "critic"],
    "unpaired": ["generator", "degenerator", "noise", "critic"],
}
RECIPES = list(ROLES)
OWNERS = [(name, owner) for name in RECIPES for owner in ROLES[name]]
ADAM = {"generator": 2e-3, "degenerator": 5e-4, "noise": 1e-2, "critic": 1e-3}
SGD = {"generator": 0.02, "degenerator": 0.005, "noise": 0.02, "critic": 0.01}


def make_recipe(name, rates, *overrides, gan="non_saturating"):
    """From the shipped config, so that its weights are checked too."""
    words = [f"recipe={name}", f"steps={STEPS}", "scale=2", "patch_size=12", "batch_size=4", "max_norm=null"]
    words += ["generator.width=8", "generator.depth=1", "ema_decay=null", "color=luma"]
    if name in ("cycle", "round_trip", "dual"):
        words += ["degenerator.width=8", "degenerator.depth=1"]
    if name == "adversarial":
        words.append("losses.generator.texture.weight=0")
    if name == "few_pairs":
        words.append("recipe.real_share=0.4")
    if "critic" in ROLES[name]:
        words += [f"gan={gan}", "critic.width=4", "critic.depth=2", "~optim.critic.optimizer.betas"]
        if gan != "wgan_gp" and name == "adversarial":
            words.append(f"losses.critic.r1={{every:{reference.R1_EVERY},weight:{reference.R1_WEIGHT}}}")
    for network in ROLES[name]:
        words += [f"optim.{network}.learning_rate={rates[network]}", f"optim.{network}.schedule.warmup=0"]
        if rates is SGD:
            words.append(f"optim.{network}.optimizer._target_=torch.optim.SGD")
    return recipe_of([*words, *overrides])


def recipe_of(words):
    with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        config = OmegaConf.to_container(hydra.compose("train", words), resolve=True)
    return assemble_recipe(Start(check_settings(config)))


def make_batches(name, device="cpu"):
    pairs = demo_pairs(("chelsea.png",), 2)
    options = {"scale": 2, "patch_size": 12, "batch_size": 4, "flip": True, "seed": 0}

    def crops(variants, **more):
        return PatchSampler(pool_in_memory(variants, "luma"), device=torch.device(device), **options, **more)

    if name not in ("few_pairs", "unpaired"):
        return Batches(crops(bicubic_variants(pairs, 2, [1], turn=False)))
    return Batches(
        crops(bicubic_variants(pairs, 2, [1], turn=False), margin=reference.MARGIN),
        crops(hr_variants([pairs[0].hr], 2, [1], turn=False), margin=reference.MARGIN, stream=1),
    )


@cache
def batches_of(name, dtype=torch.float32):
    source, batches = make_batches(name), []
    for step in range(STEPS):
        source.seek(step)
        batch = source.current()
        batches.append(type(batch)(*(images.to(dtype) for images in batch)))
    return batches


def assert_follows(recipe, name, rates, max_norm=None, device="cpu", **options):
    start, batches = copy.deepcopy(networks_of(recipe)), batches_of(name, torch.float64)
    kind = torch.optim.SGD if rates is SGD else torch.optim.Adam
    expected, _ = reference.train(reference.phases(name, **options), start, batches, kind, rates, max_norm)
    fit(recipe, batches, device=device)
    assert max(errors(start, networks_of(recipe), expected)) < 1e-7


def fit(recipe, batches, plugin=None, device="cpu", callbacks=None):
    trainer = Trainer(
        accelerator=torch.device(device).type,
        devices=1,
        max_steps=len(batches),
        plugins=plugin,
        callbacks=[
            LambdaCallback(on_train_batch_start=lambda *_: recipe.prepare(recipe.global_step)),
            *(callbacks or ()),
        ],
        **dict.fromkeys(
            ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
        ),
    )
    trainer.fit(recipe, iter(batches))
    assert trainer.global_step == len(batches)


def networks_of(recipe):
    return {name: setup.network for name, setup in recipe.network_setups.items()}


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
@pytest.mark.parametrize("max_norm", [None, 0.02])
def test_weights_match_the_plain_loop(device, name, max_norm):
    recipe = make_recipe(name, ADAM, f"max_norm={max_norm or 'null'}").double()
    assert_follows(recipe, name, ADAM, max_norm, device)


@pytest.mark.parametrize("gan", reference.OBJECTIVES)
@pytest.mark.parametrize(
    ("name", "critic"), [("adversarial", "patch"), ("adversarial", "unet"), ("unpaired", "texture")]
)
def test_each_objective_and_penalty_matches_the_plain_loop(device, name, critic, gan):
    recipe = make_recipe(name, SGD, f"critic={critic}", gan=gan).double()
    assert_follows(recipe, name, SGD, device=device, gan=gan)


@pytest.mark.parametrize("parts", [1, 2])
def test_the_texture_recipe_matches_the_plain_loop(device, parts):
    words = [
        "recipe=texture",
        "color=luma",
        f"steps={STEPS}",
        "scale=2",
        "batch_size=4",
        f"accumulate={parts}",
    ]
    words += ["generator.width=8", "generator.depth=1", "critic.width=4", "~optim.critic.optimizer.betas"]
    words += [f"~losses.generator.{key}" for key in ("texture", "grid", "adversarial.share")]
    for network in ("generator", "critic"):
        words += [f"optim.{network}.learning_rate={SGD[network]}", f"optim.{network}.schedule.warmup=0"]
        words.append(f"optim.{network}.optimizer._target_=torch.optim.SGD")
    recipe = recipe_of([*words, "+losses.generator.adversarial.weight=3"]).double()
    assert_follows(recipe, "texture", SGD, device=device)


@pytest.mark.parametrize("name", RECIPES)
def test_micro_batches_give_the_whole_batchs_weights(device, name):
    """With SGD: WGAN's gradient in the critic's last bias is 0 but for rounding, which Adam would blow up."""
    recipe = make_recipe(name, SGD, "max_norm=0.02", "accumulate=2", gan="wgan_gp").double()
    assert_follows(recipe, name, SGD, 0.02, device, gan="wgan_gp")


@pytest.mark.parametrize(("name", "owner"), OWNERS)
@pytest.mark.parametrize("rates", [ADAM, SGD], ids=["adam", "sgd"])
def test_weights_match_under_a_scale_that_grows_and_overflows(name, owner, rates):
    """SGD is here because Adam would hide a gradient that is wrong by a constant factor."""
    recipe = make_recipe(name, rates, "ema_decay=0.3").double()
    start = copy.deepcopy(networks_of(recipe))
    kind = torch.optim.SGD if rates is SGD else torch.optim.Adam
    batches, skip = batches_of(name, torch.float64), {(2, owner), (5, owner)}
    expected, history = reference.train(reference.phases(name), start, batches, kind, rates, None, skip)
    overflow = Overflow(getattr(recipe, owner), {2, 5})
    scaler = GradScaler("cpu", init_scale=16.0, growth_interval=2)
    fit(recipe, batches, ScaledOnly(scaler), callbacks=[overflow])

    # With a critic there are two updates a step, and so the scale changes between them.
    twice = [32, 64, 32, 64, 128, 64, 128, 256]
    assert overflow.scales == (twice if "critic" in ROLES[name] else [16, 32, 16, 16, 32, 16, 16, 32])
    assert recipe.skipped_steps == 2
    assert max(errors(start, networks_of(recipe), expected)) < 1e-7
    average = start["generator"].state_dict()
    for count, state in enumerate(history):
        decay = min(0.3, (1 + count) / (10 + count))
        average = {key: decay * average[key] + (1 - decay) * state[key] for key in state}
    torch.testing.assert_close(recipe.results()["generator"].state_dict(), average, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "gan"), [*((name, "non_saturating") for name in RECIPES), ("adversarial", "wgan_gp")]
)
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 5e-3), ("bf16-mixed", 0.1), ("16-mixed", 0.03)]
)
def test_real_precisions_stay_near_the_plain_loop(device, name, gan, precision, tolerance):
    """In fp16 the scale grows so fast that it overflows of itself, and those updates are left out."""
    # The terms of cycle weigh six times as much in all, and SGD at the usual rate would amplify rounding.
    rates = SGD | {"generator": 0.004} if name == "cycle" else SGD
    recipe = make_recipe(name, SGD, f"optim.generator.learning_rate={rates['generator']}", gan=gan)
    batches = batches_of(name)
    start = copy.deepcopy(networks_of(recipe))
    scaler = GradScaler(device.type, 4096.0, 64.0, 1 / 64, 2) if precision == "16-mixed" else None
    skipped, after_step = set(), recipe._after_step

    def note_skips(report):
        skipped.update((recipe.global_step, owner) for owner in report.grad_norms if not report.applied)
        after_step(report)

    recipe._after_step = note_skips
    plugin = None if precision == "fp32" else MixedPrecision(precision, device.type, scaler)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        fit(recipe, batches, plugin, device)
    assert 0 < len(skipped) < STEPS * len(ROLES[name]) / 2 if scaler else not skipped
    expected, _ = reference.train(
        reference.phases(name, gan), start, batches, torch.optim.SGD, rates, None, skipped
    )
    assert max(errors(start, networks_of(recipe), expected)) < tolerance


@pytest.mark.parametrize("gan", ["non_saturating", "wgan_gp"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_penaltys_gradient_keeps_full_precision_under_autocast(device, gan, dtype):
    """The slopes here are near 1e-6 a pixel, which fp16 would round to a few bits."""
    recipe = make_recipe("adversarial", SGD, "losses.critic.adversarial.weight=1e-30", gan=gan).eval()
    recipe.critic.score.weight.data *= 1e-2
    true = copy.deepcopy(recipe.critic).double()
    real, fake = batches_of("adversarial")[0].hr, batches_of("adversarial")[1].hr
    if gan == "wgan_gp":
        share = recipe.draws(real).uniform("between", 1, 1, 1)
        loss = 10 * ((reference.slope_norms(true, real.lerp(fake, share).double()) - 1) ** 2).mean()
    else:
        loss = (
            reference.R1_EVERY
            * reference.R1_WEIGHT
            / 2
            * (reference.slope_norms(true, real.double()) ** 2).mean()
        )
    expected = torch.autograd.grad(loss, true.body[0][0].parametrizations.weight.original)[0]

    attach(recipe, device.type)
    with torch.autocast(device.type, dtype), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = recipe.updater.gradients(critic_loss(recipe, fake.to(device), real.to(device)), "critic")
    (found,) = (grad for grad in found if grad.shape == expected.shape)
    assert (found.cpu() - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("name", ["cycle", "round_trip"])
def test_logged_values_are_those_of_the_definition(name):
    batches = batches_of(name)
    recipe = make_recipe(name, ADAM, "accumulate=2")
    networks = copy.deepcopy(networks_of(recipe))
    G, D = (network.double() for network in networks.values())
    lr, hr = (images.double() for images in batches[0])
    fit(recipe, batches[:1])
    logged = {name: count.mean for name, count in recipe.tally.take().items()}
    losses = reference.phases(name)[0](networks, (lr, hr), Draws(0, 0, torch.arange(4)).within("recipe"), 0)
    restored = G(lr if name == "cycle" else D(hr))
    expected = {
        "generator/loss": losses["generator"],
        "generator/ssim": reference.ssim(restored, hr),
        "generator/cycle": reference.charbonnier(D(restored), lr, 0.005 if name == "cycle" else 0),
        "generator/psnr": (-10 * (restored - hr).square().mean((1, 2, 3)).log10()).mean(),
        "degenerator/loss": losses["degenerator"],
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
    recipe.prepare(step)
    sampler.seek(step)
    recipe.training_step(sampler.current())


def attach(recipe, device, scaler=None):
    plugin = MixedPrecision("16-mixed", device, scaler or GradScaler(device))
    recipe.to(device).trainer = Trainer(accelerator=device, devices=1, plugins=plugin, barebones=True)
    recipe.configure_optimizers()
    return partial(torch.autocast, device, torch.float16, cache_enabled=False)


@pytest.mark.parametrize("name", RECIPES)
def test_a_whole_step_reads_no_value_back(name):
    """Fake tensors hold no values, so reading one raises."""
    recipe, sampler = (
        make_recipe(name, ADAM, "ema_decay=0.9", "max_norm=1", "accumulate=2"),
        make_batches(name),
    )
    autocast = attach(recipe, "cpu")
    with FakeTensorMode(allow_non_fake_inputs=True), autocast():
        step_by_hand(recipe, sampler, 0)
    logged = {name for names in recipe.tally.state_dict() for name in names}
    assert {f"{owner}/grad_norm" for owner in recipe.network_setups} <= logged


@pytest.mark.gpu
@pytest.mark.parametrize("name", RECIPES)
def test_a_whole_step_never_waits_for_the_gpu(name):
    recipe, sampler = make_recipe(name, ADAM, "ema_decay=0.9", "max_norm=1"), make_batches(name, "cuda")
    with attach(recipe, "cuda")():
        step_by_hand(recipe, sampler, 0)
        torch.cuda.set_sync_debug_mode("error")
        try:
            step_by_hand(recipe, sampler, 1)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert recipe.tally.take()["generator/loss"].seen == 2
