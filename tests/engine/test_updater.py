import copy
import inspect
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.amp import GradScaler
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop

from cycletrain import Updater
from cycletrain.engine.updater import MIN_LOSS_SCALE
from tests.engine.toys import (
    assert_same,
    losses,
    make_batch,
    make_networks,
    make_optimizers,
    plain_step,
    simultaneous,
    true_gradients,
)

OPTIMIZERS = [
    (Adam, {}),
    (Adam, {"fused": True}),
    (AdamW, {"fused": True, "weight_decay": 0.1}),
    (SGD, {"momentum": 0.9}),
    (SGD, {"momentum": 0.9, "dampening": 0.5, "fused": True}),
    (RMSprop, {}),
]


def plain(options):
    return {key: value for key, value in options.items() if key != "fused"}


def grads(network):
    return [parameter.grad for parameter in network.parameters()]


@pytest.fixture
def networks():
    return make_networks()


@pytest.fixture
def updater(networks):
    return Updater(make_optimizers(networks))


@given(
    faults=st.lists(st.sampled_from([None, None, "generator", "degenerator"]), min_size=1, max_size=10),
    optimizer=st.sampled_from(OPTIMIZERS),
    scaled=st.booleans(),
    max_norm=st.sampled_from([None, 0.3]),
    fault=st.sampled_from([torch.inf, torch.nan]),
)
def test_any_run_of_overflows_matches_a_float64_loop_without_those_steps(
    faults, optimizer, scaled, max_norm, fault
):
    kind, options = optimizer
    networks, reference = make_networks(), make_networks(torch.float64)
    reference_optimizers = make_optimizers(reference, kind, **plain(options))
    scaler = GradScaler("cpu", init_scale=1024.0, growth_interval=2, enabled=scaled)
    updater = Updater(make_optimizers(networks, kind, **options), scaler=scaler, max_norm=max_norm)
    scale, clean = 1024.0, 0
    for step, broken in enumerate(faults):
        both = losses(networks, make_batch(step))
        if broken:
            both[broken] = both[broken] * fault
            scale, clean = scale / 2, 0
        else:
            plain_step(reference, reference_optimizers, make_batch(step, torch.float64), max_norm=max_norm)
            scale, clean = (scale * 2, 0) if clean else (scale, 1)
        assert bool(simultaneous(updater, both).applied) == (broken is None)
        assert scaler.get_scale() == (scale if scaled else 1)
    assert_same(networks, reference, atol=2e-5)


@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("broken", ["generator", "degenerator"])
def test_an_overflow_moves_nothing_in_any_precision(device, kind, options, dtype, broken):
    networks = make_networks(device=device)
    optimizers = make_optimizers(networks, kind, **options)
    updater = Updater(optimizers, scaler=GradScaler(device.type, 256.0, enabled=dtype == torch.float16))

    def step(factor):
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            both = losses(networks, make_batch(0, device=device))
            return simultaneous(updater, both | {broken: both[broken] * factor})

    def state():
        return copy.deepcopy([networks.state_dict(), *(o.state_dict()["state"] for o in optimizers.values())])

    assert step(1.0).applied
    before = state()
    report = step(torch.inf)
    assert report.applied.shape == ()
    assert not report.applied
    assert [name for name, norm in report.grad_norms.items() if not norm.isfinite()] == [broken]
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert grads(networks) == [None] * 8


def test_backward_reaches_its_owner_alone(networks, updater):
    lr, hr = make_batch(0)
    hr.requires_grad_()
    updater.backward(losses(networks, (lr, hr))["degenerator"], "degenerator")
    assert grads(networks["generator"]) == [None] * 4
    assert hr.grad is None
    torch.testing.assert_close(
        grads(networks["degenerator"]), true_gradients(networks, (lr, hr), "degenerator")
    )


def test_one_loss_can_have_two_owners(networks, updater):
    updater.backward(losses(networks, make_batch(0))["generator"], "generator", "degenerator")
    for owner, network in networks.items():
        torch.testing.assert_close(
            grads(network), true_gradients(networks, make_batch(0), owner, "generator")
        )


def test_alternating_steps_cover_only_the_owners_named(networks):
    reference = make_networks(torch.float64)
    reference_optimizers = make_optimizers(reference)
    scaler = GradScaler("cpu", init_scale=4.0, growth_interval=1)
    updater = Updater(make_optimizers(networks, fused=True), scaler=scaler)
    for step in range(3):
        for owner in ("degenerator", "generator"):
            updater.backward(losses(networks, make_batch(step))[owner], owner)
            assert list(updater.step().grad_norms) == [owner]
            plain_step(reference, reference_optimizers, make_batch(step, torch.float64), [owner])
    assert scaler.get_scale() == 4 * 2**6
    assert_same(networks, reference, atol=1e-5)


def test_accumulated_halves_equal_the_whole_batch(networks, updater):
    lr, hr = make_batch(0)
    for half in zip(lr.chunk(2), hr.chunk(2), strict=True):
        updater.backward(losses(networks, half)["generator"] / 2, "generator")
    torch.testing.assert_close(grads(networks["generator"]), true_gradients(networks, (lr, hr), "generator"))


def test_a_gradient_penalty_is_right_under_a_loss_scale(networks):
    critic = networks["degenerator"]

    def penalty():
        x = make_batch(0)[1].requires_grad_()
        return torch.autograd.grad(critic(x).sum(), x, create_graph=True)[0].square().mean()

    expected = torch.autograd.grad(penalty(), critic[0].weight)[0]
    before = critic[0].weight.detach().clone()
    updater = Updater({"critic": SGD(critic.parameters(), lr=1)}, scaler=GradScaler("cpu"))
    updater.backward(penalty(), "critic")
    updater.step()
    torch.testing.assert_close(before - critic[0].weight, expected)


def test_gradients_are_unscaled_in_order_and_leave_no_trace(networks):
    frozen, unused = networks["generator"][0].bias.requires_grad_(False), nn.Parameter(torch.ones(1))
    first, last = networks["generator"][0].weight, networks["generator"][2].weight
    optimizer = SGD([{"params": [last, unused]}, {"params": [frozen, first]}])
    updater = Updater({"generator": optimizer}, scaler=GradScaler("cpu"))
    loss = losses(networks, make_batch(0))["generator"]
    found = updater.gradients(loss, "generator", retain_graph=True)
    assert found[1] is found[2] is None
    torch.testing.assert_close([found[0], found[3]], torch.autograd.grad(loss, [last, first]))
    assert grads(networks) == [None] * 8
    with pytest.raises(RuntimeError, match="nothing pending"):
        updater.step()


def test_norms_are_unscaled_and_taken_before_clipping(networks):
    expected = {
        owner: nn.utils.get_total_norm(true_gradients(networks, make_batch(0), owner)) for owner in networks
    }
    updater = Updater(make_optimizers(networks), scaler=GradScaler("cpu"), max_norm=1e-3)
    torch.testing.assert_close(simultaneous(updater, losses(networks, make_batch(0))).grad_norms, expected)


def test_a_huge_finite_gradient_is_clipped_rather_than_skipped(device):
    weight = nn.Parameter(torch.zeros(4, device=device))
    updater = Updater({"net": SGD([weight], lr=1)}, max_norm=1.0)
    updater.backward((weight * 1e25).sum(), "net")
    assert updater.step().applied
    torch.testing.assert_close(weight.detach().cpu(), torch.full((4,), -0.5))


def test_the_loss_scale_has_a_floor(networks):
    scaler = GradScaler("cpu")
    updater = Updater(make_optimizers(networks), scaler=scaler)
    for _ in range(200):
        updater.backward(losses(networks, make_batch(0))["generator"] * torch.nan, "generator")
        updater.step()
    assert scaler.get_scale() == MIN_LOSS_SCALE
    assert simultaneous(updater, losses(networks, make_batch(0))).applied
    assert all(parameter.isfinite().all() for parameter in networks.parameters())


def test_backward_runs_outside_autocast(device):
    weight = nn.Parameter(torch.ones(1, 1, device=device))
    updater = Updater({"net": SGD([weight])})
    loss = (torch.full((1, 1), 2e5, device=device) @ weight).sum()
    with torch.autocast(device.type, torch.float16):
        updater.backward(loss, "net")
        assert torch.is_autocast_enabled(device.type)
    assert weight.grad.item() == 2e5


def test_a_forward_after_the_step_sees_the_new_weights(device):
    layer = nn.Linear(1, 1, bias=False, device=device)
    nn.init.ones_(layer.weight)
    updater = Updater({"net": SGD(layer.parameters(), lr=0.5)})
    with torch.autocast(device.type, torch.bfloat16):
        updater.backward(layer(torch.ones(1, 1, device=device)).sum(), "net")
        updater.step()
        assert layer(torch.ones(1, 1, device=device)).item() == 0.5


def test_sparse_gradients_accumulate_and_clip():
    sparse = nn.Embedding(5, 2, sparse=True)
    dense = nn.Embedding.from_pretrained(sparse.weight.detach().clone(), freeze=False)
    for table in (sparse, dense):
        updater = Updater({"table": Adagrad(table.parameters())}, scaler=GradScaler("cpu"), max_norm=0.1)
        for rows in ([0, 1, 1], [1, 3]):
            updater.backward(table(torch.tensor(rows)).square().sum(), "table")
        assert updater.step().applied
    torch.testing.assert_close(sparse.weight, dense.weight)


@pytest.mark.parametrize("fused", [True, False])
def test_only_unfused_optimisers_make_a_step_read_a_value(fused):
    """Fake tensors hold no values, so reading one raises."""
    networks = make_networks()
    optimizers = make_optimizers(networks, fused=fused)
    with FakeTensorMode(allow_non_fake_inputs=True):
        updater = Updater(optimizers, scaler=GradScaler("cpu"), max_norm=1.0)
        both = losses(networks, (torch.ones(8, 2), torch.ones(8, 4)))
        if fused:
            assert simultaneous(updater, both).applied.shape == ()
        else:
            with pytest.raises(DataDependentOutputException):
                simultaneous(updater, both)


def test_a_forgotten_retain_graph_names_both_calls(networks, updater):
    simultaneous(updater, losses(networks, make_batch(0)))
    both = losses(networks, make_batch(0))
    line = inspect.currentframe().f_lineno
    updater.backward(both["degenerator"], "degenerator")
    with pytest.raises(RuntimeError) as caught:
        updater.backward(both["generator"], "generator")
    assert str(caught.value).startswith(
        f"backward('generator') at {__file__}:{line + 3} goes through a graph that was freed by "
        f"backward('degenerator') at {__file__}:{line + 1}. Pass retain_graph=True"
    )
    assert grads(networks["generator"]) == [None] * 4


@pytest.mark.parametrize("fused", [True, False])
def test_stepping_between_two_backwards_of_one_graph_is_an_error(networks, fused):
    updater = Updater(make_optimizers(networks, fused=fused))
    both = losses(networks, make_batch(0))
    updater.backward(both["degenerator"], "degenerator", retain_graph=True)
    updater.step()
    with pytest.raises(RuntimeError, match=r"If step\(\) at .*test_updater.py:\d+ came in between"):
        updater.backward(both["generator"], "generator")


def test_a_loss_that_misses_an_owner_is_refused_and_changes_nothing(networks, updater):
    updater.backward(losses(networks, make_batch(0))["degenerator"], "degenerator")
    before = copy.deepcopy(grads(networks["degenerator"]))
    with pytest.raises(ValueError, match="none of the parameters of 'generator'"):
        updater.backward(networks["degenerator"](make_batch(0)[1]).sum(), "degenerator", "generator")
    torch.testing.assert_close(grads(networks["degenerator"]), before, rtol=0, atol=0)
    assert list(updater.step().grad_norms) == ["degenerator"]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda u, loss: u.backward(loss, "critic"), "Unknown owner 'critic'.*'generator', 'degenerator'"),
        (lambda u, loss: u.gradients(loss, "critic"), "Unknown owner 'critic'"),
        (lambda u, loss: u.backward(loss), "needs the owners"),
        (lambda u, loss: u.backward(loss.detach(), "generator"), "it has no graph"),
        (lambda u, loss: u.backward(loss.expand(3), "generator"), r"scalar tensor, but has shape \(3,\)"),
        (lambda u, loss: u.backward(loss.item(), "generator"), "scalar tensor, but is float"),
        (lambda u, loss: u.gradients(loss, "degenerator"), "none of the parameters of 'degenerator'"),
        (lambda u, loss: u.step(), "nothing pending"),
    ],
)
def test_misuse_is_refused(networks, updater, misuse, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        misuse(updater, networks["generator"](make_batch(0)[0]).sum())


def test_an_owner_named_twice_learns_once(networks, updater):
    updater.backward(losses(networks, make_batch(0))["generator"], "generator", "generator")
    torch.testing.assert_close(
        grads(networks["generator"]), true_gradients(networks, make_batch(0), "generator")
    )


def test_bad_construction_is_refused(networks):
    with pytest.raises(ValueError, match="in two optimisers, 'one' and 'all'"):
        Updater({"one": SGD(networks["generator"].parameters()), "all": SGD(networks.parameters())})
    with pytest.raises(ValueError, match="by name"):
        Updater([SGD(networks.parameters())])
    with pytest.raises(ValueError, match="max_norm is 0"):
        Updater(make_optimizers(networks), max_norm=0)


def test_importing_the_updater_brings_in_nothing_but_torch():
    script = (
        "import sys, torch; before = set(sys.modules); from cycletrain import Updater; "
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert set(imported.stdout.split()) - {"torch"} == {"cycletrain"}
