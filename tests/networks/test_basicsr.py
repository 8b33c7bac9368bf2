"""Our networks against BasicSR's own, from the same file. CI runs these where it is installed."""

import importlib.util
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from cycletrain.runs.conventions import layout_of
from cycletrain.runs.weights import SavedNetwork, build_network
from tests.support import photo_tensor

BASICSR = importlib.util.find_spec("basicsr")
pytestmark = pytest.mark.skipif(BASICSR is None, reason="needs BasicSR")


@pytest.fixture
def basicsr(monkeypatch):
    """Loads one file of its architectures. The package itself cannot be imported with today's torchvision."""

    def load(name):
        path = Path(BASICSR.origin).parent / f"archs/{name}.py"
        spec = importlib.util.spec_from_file_location(f"basicsr.archs.{name}", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    registry = SimpleNamespace(register=lambda **_: lambda cls: cls)
    unused = {"ModulatedDeformConvPack": object, "modulated_deform_conv": None, "get_root_logger": None}
    for name in ("basicsr.utils.registry", "basicsr.utils", "basicsr.ops.dcn"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(ARCH_REGISTRY=registry, **unused))
    monkeypatch.setitem(sys.modules, "basicsr.archs.arch_util", load("arch_util"))
    return load


def ours_from(theirs, name, **arguments):
    node, state = {"_target_": f"cycletrain.networks.{name}", "channels": 3, **arguments}, theirs.state_dict()
    network = build_network(node | layout_of(state, node), "generator")
    SavedNetwork(Path("theirs.pth"), "generator", node, 4, "rgb", state, plain=True).load_into(network)
    return network


def assert_same_function(ours, theirs, images):
    """Two passes and their gradients while training, the state that those leave, and a pass in eval mode."""
    results = []
    for network in (ours.double(), theirs.double()):
        outputs = [network(batch) for batch in (images.double(), 1 - images.double())]
        sum(output.square().mean() for output in outputs).backward()
        gradients = {key: parameter.grad for key, parameter in network.named_parameters()}
        results.append((outputs, gradients, dict(network.state_dict()), network.eval()(images.double())))
    torch.testing.assert_close(*results, rtol=1e-7, atol=1e-10)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scale", [1, 2, 4])
def test_rrdb(basicsr, scale):
    theirs = basicsr("rrdbnet_arch").RRDBNet(3, 3, scale, 8, 2, 4)
    ours = ours_from(theirs, "RRDB", scale=scale, width=8, depth=2, growth=4)
    assert_same_function(ours, theirs, photo_tensor(side=8))
    assert ours.float()(torch.rand(1, 3, 1, 7)).shape == (1, 3, scale, 7 * scale)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scale", [2, 3, 4])
def test_edsr_and_compact(basicsr, scale):
    theirs = basicsr("edsr_arch").EDSR(3, 3, 8, 2, scale, res_scale=0.1)
    ours = ours_from(theirs, "EDSR", scale=scale, width=8, depth=2, residual_scale=0.1)
    assert_same_function(ours, theirs, photo_tensor(side=8))
    theirs = basicsr("srvgg_arch").SRVGGNetCompact(3, 3, 8, 2, scale)
    assert_same_function(
        ours_from(theirs, "Compact", scale=scale, width=8, depth=2), theirs, photo_tensor(side=8)
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("skips", [True, False])
def test_the_unet_critic(basicsr, skips):
    theirs = basicsr("discriminator_arch").UNetDiscriminatorSN(3, 4, skips)
    assert_same_function(ours_from(theirs, "UNetCritic", width=4, skips=skips), theirs, photo_tensor(side=16))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("side", "depth"), [(128, 5), (256, 6)])
def test_the_vgg_critic(basicsr, side, depth):
    theirs = basicsr("discriminator_arch").VGGStyleDiscriminator(3, 2, side)
    ours = ours_from(theirs, "VGGCritic", width=2, depth=depth)
    assert_same_function(ours, theirs, photo_tensor(side=side))
    assert ours.float()(photo_tensor(side=72)).shape == (2, 1)
