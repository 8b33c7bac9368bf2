"""Work that hundreds of tests would repeat with the same inputs is done once, in their own process."""

import copy
import hashlib
import pickle
from functools import wraps
from types import SimpleNamespace

import torch._subclasses.fake_tensor
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository

from cycletrain.calibration import measure
from cycletrain.config.app import FileConfigSource
from cycletrain.config.defaults import CONF_DIR
from cycletrain.data import demo


def install():
    _remember_packaged_configs()
    for name in ("calibrate_pairs", "calibrate_unpaired"):
        setattr(measure, name, _by_content(getattr(measure, name)))
    demo.bicubic_pair = _by_content(demo.bicubic_pair)
    # Tracing makes a FakeTensorMode for every tensor, and each walks pytest's deep stack for a debug note.
    fake = torch._subclasses.fake_tensor
    fake.traceback = SimpleNamespace(**vars(fake.traceback) | {"extract_stack": list})


def _by_content(function):
    known = {}

    @wraps(function)
    def remembered(*arguments):
        digest = hashlib.sha1()
        pickler = pickle.Pickler(SimpleNamespace(write=digest.update))
        pickler.dispatch_table = {torch.Tensor: lambda each: (torch.from_numpy, (each.numpy(),))}
        pickler.dump(arguments)
        if (key := digest.digest()) not in known:
            known[key] = function(*arguments)
        return copy.deepcopy(known[key])

    return remembered


def _remember_packaged_configs():
    """Cache the parsing and merging of our own YAML files, which is two thirds of the time to compose."""
    load, merge, loaded, merged = (
        ConfigRepository.load_config,
        ConfigLoaderImpl._compose_config_from_defaults_list,
        {},
        {},
    )

    def load_config(repository, config_path):
        if not (sources := _packaged(repository)):
            return load(repository, config_path)
        if (key := (sources, config_path)) not in loaded:
            earlier, FileConfigSource.referenced = FileConfigSource.referenced, set()
            try:
                loaded[key] = pickle.dumps(load(repository, config_path)), FileConfigSource.referenced
            finally:
                FileConfigSource.referenced = earlier
        FileConfigSource.referenced.update(loaded[key][1])
        return pickle.loads(loaded[key][0])  # Hydra merges into what it is given.

    def merge_defaults(loader, defaults, repo):
        if not (sources := _packaged(repo)):
            return merge(loader, defaults, repo)
        if (key := (sources, *((each.config_path, each.package) for each in defaults))) not in merged:
            merged[key] = pickle.dumps(merge(loader, defaults, repo))
        return pickle.loads(merged[key])

    ConfigRepository.load_config = load_config
    ConfigLoaderImpl._compose_config_from_defaults_list = merge_defaults


def _packaged(repository):
    """Its sources, unless one is a folder that a test may write to."""
    sources = tuple((type(each), each.scheme(), each.path) for each in repository.get_sources())
    return sources if all(scheme != "file" or path == str(CONF_DIR) for _, scheme, path in sources) else None
