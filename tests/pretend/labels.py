"""Builds and loads labels.cpp."""

import ctypes
import subprocess
import zlib
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

SOURCE = Path(__file__).with_suffix(".cpp")


@cache
def library():
    version = zlib.crc32(SOURCE.read_bytes() + torch.__version__.encode())
    built = SOURCE.parent / "__pycache__" / f"labels-{version:x}.so"
    built.parent.mkdir(exist_ok=True)
    with FileLock(built.with_suffix(".lock")):
        if not built.exists():
            home, partial = Path(torch.__file__).parent, built.with_suffix(".partial")
            flags = (
                f"-std=c++20 -shared -fPIC -w -D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
            )
            paths = [f"-I{home}/include", f"-L{home}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["c++", *flags.split(), SOURCE, *paths, "-o", partial], check=True)
            partial.rename(built)
    loaded = ctypes.PyDLL(built)
    loaded.label.argtypes = ctypes.c_void_p, ctypes.c_bool
    return loaded


def relabel(tensors, on_device):
    """In place, so the tensors keep their memory, their views and their graph."""
    label = library().label
    for tensor in tensors:
        label(tensor._cdata, on_device)


@contextmanager
def as_host(tensors):
    relabel(tensors, False)
    try:
        yield
    finally:
        relabel(tensors, True)
