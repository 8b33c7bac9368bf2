"""The catalogue's loops, with their mistakes made again as far as an Updater allows: right, or refused."""

from functools import partial

import pytest
import torch
from torch.nn.functional import mse_loss, softplus

from cycletrain import Updater
from cycletrain.bugs import find

pytestmark = pytest.mark.filterwarnings("ignore")


def load(name):
    return find(name).load()


def updater_for(bug, *, fused=None, scaler=None, max_norm=None, **networks):
    optimizers = {
        name: torch.optim.SGD(network.parameters(), bug.RATE, fused=fused)
        for name, network in networks.items()
    }
    return Updater(optimizers, scaler=scaler, max_norm=max_norm)


def weights(*networks):
    return torch.cat([network.weight.detach().flatten() for network in networks])


def applied_gradient(bug, updater, *networks):
    """Steps, and reads the gradient from how far plain SGD has moved the weights."""
    before = weights(*networks)
    updater.step()
    return ((before - weights(*networks)) / bug.RATE).tolist()


def true(bug):
    return pytest.approx(bug.true(), rel=1e-4, abs=1e-6)


def critic_loss(critic, fake, real):
    return softplus(critic(fake)).mean() + softplus(-critic(real)).mean()


def test_a_freed_graph_is_refused_and_a_retained_one_is_right():
    bug = load("burn-2077")

    def train(retain_graph):
        degenerator, generator, lr, hr = bug.setup()
        updater = updater_for(bug, degenerator=degenerator, generator=generator)
        for _ in range(bug.STEPS):
            down = degenerator(hr)
            up = generator(down)
            updater.backward(bug.network_loss(down, lr, up, hr), "degenerator", retain_graph=retain_graph)
            updater.backward(bug.network_loss(up, hr, degenerator(up), lr), "generator")
            gradient = applied_gradient(bug, updater, degenerator, generator)
        return gradient

    assert train(retain_graph=True) == true(bug)
    with pytest.raises(RuntimeError, match=r"backward\('generator'\).*freed by backward\('degenerator'\)"):
        train(retain_graph=False)


@pytest.mark.parametrize("name", ["stale-weights", "stale-weights-fused"])
def test_a_step_between_two_backwards_is_refused(name):
    bug = load(name)
    generator, critic, noise, real = bug.setup()
    updater = updater_for(bug, fused=name.endswith("fused"), generator=generator, critic=critic)
    score = critic(generator(noise))
    updater.backward(softplus(score).mean() + softplus(-critic(real)).mean(), "critic", retain_graph=True)
    updater.step()
    with pytest.raises(RuntimeError, match=r"step\(\) at .* came in between"):
        updater.backward(softplus(-score).mean(), "generator")


def test_no_gradient_goes_stale():
    bug = load("stale-grad")
    generator, critic, noise, real = bug.setup()
    updater = updater_for(bug, generator=generator, critic=critic)
    for _ in range(bug.STEPS):
        for _ in range(bug.CRITIC_STEPS):
            updater.backward(critic_loss(critic, generator(noise), real), "critic")
            gradient = applied_gradient(bug, updater, critic)
        updater.backward(softplus(-critic(generator(noise))).mean(), "generator")
        updater.step()
    assert gradient == true(bug)


def test_no_loss_leaks():
    bug = load("cross-loss-leak")
    generator, critic, noise, real = bug.setup()
    updater = updater_for(bug, generator=generator, critic=critic)
    for _ in range(bug.STEPS):
        updater.backward(softplus(-critic(generator(noise))).mean(), "generator")
        updater.step()
        updater.backward(critic_loss(critic, generator(noise), real), "critic")
        gradient = applied_gradient(bug, updater, critic)
    assert gradient == true(bug)


def test_a_gradient_that_is_not_finite_is_skipped():
    bug = load("non-finite-loss-term")

    def train(leave_out):
        network, batches = bug.setup()
        updater, applied = updater_for(bug, network=network), []
        for step, (source, target) in enumerate(batches):
            if step != leave_out:
                output = network(source)
                updater.backward(
                    mse_loss(output, target) - bug.similarity(output, target) ** bug.POWER, "network"
                )
                applied.append(bool(updater.step().applied))
        return weights(network).tolist(), applied

    found, applied = train(leave_out=None)
    assert applied == [step != bug.INVERTED_BATCH for step in range(bug.STEPS)]
    assert found == train(leave_out=bug.INVERTED_BATCH)[0]


def test_a_loss_for_a_network_without_an_optimiser_is_refused():
    bug = load("optimizer-coverage")
    (first, second), fake, real = bug.setup()
    with pytest.raises(ValueError, match="reaches none of the parameters of 'critics'"):
        updater_for(bug, critics=first).backward(critic_loss(second, fake, real), "critics")


def test_an_owner_that_is_cut_from_the_graph_is_refused():
    bug = load("params-cut-from-graph")
    trunk, head, source, target = bug.setup()
    loss = mse_loss(head(bug.checkpoint(trunk, source, use_reentrant=True)), target)
    with pytest.raises(ValueError, match="reaches none of the parameters of 'trunk'"):
        updater_for(bug, trunk=trunk, head=head).backward(loss, "trunk", "head")


def test_a_dead_term_with_a_backward_of_its_own_is_refused():
    bug = load("dead-loss-term")
    generator, perceive, source, target = bug.setup()
    term = mse_loss(perceive(generator(source)).detach(), perceive(target))
    with pytest.raises(ValueError, match="it has no graph"):
        updater_for(bug, generator=generator).backward(term, "generator")


def test_a_penalty_without_create_graph_is_refused_and_one_with_it_is_right():
    bug = load("missing-create-graph")
    critic, fake, real = bug.setup()
    updater = updater_for(bug, critic=critic)
    (slope,) = torch.autograd.grad(critic(real.requires_grad_()).sum(), real)
    with pytest.raises(ValueError, match="it has no graph"):
        updater.backward(slope.square().mean(), "critic")
    for _ in range(bug.STEPS):
        updater.backward(bug.critic_loss(critic, fake, real.detach(), create_graph=True), "critic")
        gradient = applied_gradient(bug, updater, critic)
    assert gradient == true(bug)


def test_gradients_are_clipped_after_unscaling():
    bug = load("scaled-grads-used-raw")
    network, source, target = bug.setup()
    updater = updater_for(
        bug, scaler=torch.amp.GradScaler(bug.DEVICE), max_norm=bug.MAX_NORM, network=network
    )
    for _ in range(bug.STEPS):
        updater.backward(mse_loss(network(source), target), "network")
        gradient = applied_gradient(bug, updater, network)
    assert gradient == true(bug)


def cycle(bug, scaler, spikes, cycle_weight):
    degenerator, generator, lr, hr = bug.setup()
    updater = updater_for(bug, scaler=scaler, degenerator=degenerator, generator=generator)
    for spike in spikes:
        down = degenerator(hr)
        restoration = mse_loss(generator(down), hr)
        updater.backward(mse_loss(down, lr) + cycle_weight * restoration, "degenerator", retain_graph=True)
        updater.backward(spike * restoration, "generator")
        gradient = applied_gradient(bug, updater, generator)
    return gradient, weights(degenerator, generator).tolist()


def test_the_scale_changes_only_after_both_steps():
    bug = load("scale-changed-between-steps")
    scaler = torch.amp.GradScaler(bug.DEVICE, init_scale=16.0, growth_interval=1)
    assert cycle(bug, scaler, [1.0] * bug.STEPS, cycle_weight=0)[0] == true(bug)


def test_both_networks_step_or_neither():
    bug = load("partial-step")
    assert cycle(bug, torch.amp.GradScaler(bug.DEVICE, init_scale=bug.SCALE), bug.SPIKES, 1)[1] == true(bug)


def test_the_autocast_cache_is_cleared():
    bug = load("stale-autocast-cache")
    network, source = bug.setup()
    updater, gradients = updater_for(bug, network=network), []
    with torch.autocast(bug.DEVICE, torch.bfloat16):
        for _ in range(bug.STEPS):
            updater.backward(network(source).float().square().sum(), "network")
            gradients += applied_gradient(bug, updater, network)
    assert gradients == true(bug)


def test_a_kept_loss_holds_no_activations_unless_retention_is_asked_for():
    bug = load("graph-retention")
    network, batch = bug.setup()
    updater = updater_for(bug, network=network)
    for retain_graph in (False, True):
        hidden = network[:2](batch)
        alive = bug.weakref.ref(hidden.untyped_storage())
        loss = network[2](hidden).square().mean()
        del hidden
        updater.backward(loss, "network", retain_graph=retain_graph)
        updater.step()
        assert (alive() is not None) == retain_graph


def train_on_rank(name, rank):
    bug = load(name)
    network, source, target = bug.setup()
    updater = updater_for(bug, network=network)
    for _ in range(bug.STEPS):
        updater.backward(mse_loss(network(source[rank]), target[rank]), "network")
        updater.step()
    return weights(network).tolist()


@pytest.mark.slow
def test_ranks_stay_together():
    bug = load("rank-drift")
    assert bug.on_every_rank(partial(train_on_rank, "rank-drift")) == true(bug)


def test_retaining_a_compiled_graph_is_refused_with_a_remedy_that_works():
    bug = load("compiled-retained-graph")

    def train():
        first, last, batch = bug.setup()
        torch.compiler.reset()
        network = torch.compile(torch.nn.Sequential(first, torch.nn.Tanh(), last), backend="aot_eager")
        updater = updater_for(bug, network=network)
        for step in range(bug.STEPS):
            output = network(batch)
            updater.backward((output - batch).square().mean(), "network", retain_graph=step >= bug.WARM_UP)
            if step >= bug.WARM_UP:
                updater.backward(output.square().mean(), "network")
            gradient = applied_gradient(bug, updater, first)
        return gradient

    with pytest.raises(RuntimeError, match=r"backward\('network'\) at .*donated_buffer = False"):
        train()
    with torch._functorch.config.patch(donated_buffer=False):
        assert train() == true(bug)
