import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests.support import SHARED, photo, save_image

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

# Two test processes share two cores.
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def no_wandb_login(tmp_path_factory):
    """Tests must not find the developer's wandb account, nor reach any server."""
    home = tmp_path_factory.mktemp("wandb-home")
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        del os.environ[name]
    os.environ.update(
        NETRC=str(home / "netrc"),
        WANDB_CONFIG_DIR=str(home),
        WANDB_CACHE_DIR=str(home),
        WANDB_DATA_DIR=str(home),
        WANDB_ERROR_REPORTING="false",
        OMP_NUM_THREADS="1",
    )


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def shared() -> Path:
    if not (SHARED / "data").is_dir():
        pytest.skip("needs the benchmark images in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def photos(tmp_path_factory) -> Path:
    """Four crops of real photos, one of them grey, with sides that no scale divides evenly. Read only."""
    folder = tmp_path_factory.mktemp("photos")
    for name in ("astronaut", "camera", "chelsea", "coffee"):
        save_image(folder / f"{name}.png", photo(name)[100:201, 150:265])
    return folder
