"""Helpers that several test modules share."""

import contextlib
import csv
import io
import json
import os
import signal
import struct
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import skimage.data
import torch
from PIL import Image
from safetensors.torch import load_file

from cycletrain.cli.main import main

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
COMMAND = [sys.executable, "-m", "cycletrain"]
TINY = ("batch_size=4", "patch_size=12", "data.zooms=[1]", "wandb.mode=disabled")


def photo(name):
    return getattr(skimage.data, name)()


def photo_tensor(name="astronaut", side=48, dtype=torch.float32):
    """Two crops, as a 2 x 3 x side x side batch."""
    image = torch.from_numpy(photo(name)).permute(2, 0, 1).to(dtype) / 255
    return torch.stack([image[:, at : at + side, 2 * at : 2 * at + side] for at in (40, 100)])


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.squeeze(-1) if pixels.shape[2:] == (1,) else pixels).save(path)


@dataclass
class Outcome:
    status: int
    out: str
    err: str


def cycletrain(*words):
    """Run the command in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
    return Outcome(status, out.getvalue(), err.getvalue())


def succeed(*words):
    outcome = cycletrain(*words)
    assert outcome.status == 0, outcome.err
    return outcome


def refusal(*words):
    outcome = cycletrain(*words)
    assert outcome.status == 2, outcome
    assert outcome.err.count("error: ") == 1
    assert "Traceback" not in outcome.err
    return outcome.err.partition("error: ")[2]


def tiny(folder, photos, *overrides):
    """The words of a training run that takes a moment."""
    return ("train", f"run_dir={folder}", f"data.hr={photos}", "steps=4", *TINY, *overrides)


def needed_folders(words, photos):
    """What a recipe among the words needs besides `data.hr`."""
    keys = {"recipe=few_pairs": "data.extra_hr", "recipe=unpaired": "data.lr"}
    return [f"{keys[word]}={photos}" for word in words if word in keys]


def launch(*words, command=COMMAND, **variables):
    """Start a real process, in a process group of its own."""
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
        "start_new_session": True,
    }
    return subprocess.Popen([*command, *map(str, words)], cwd=ROOT, env=os.environ | variables, **options)


def finish(process, timeout=150):
    try:
        said, _ = process.communicate(timeout=timeout)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return Outcome(process.returncode, "", said)


def train(folder, photos, *overrides):
    succeed(*tiny(folder, photos, *overrides))
    return folder


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def metrics(folder):
    with (folder / "metrics.csv").open(newline="") as file:
        return [{key: float(value) for key, value in row.items() if value} for row in csv.DictReader(file)]


def weights(folder):
    return {path.stem: load_file(path) for path in folder.glob("*.safetensors")}


def assert_same_weights(first, second, atol=0.0):
    assert weights(first)
    # GPU kernels add in no fixed order, so only a CPU repeats itself bit for bit.
    atol = max(atol, 2e-2) if torch.cuda.is_available() else atol
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=atol)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def wandb_records(folder):
    """The records of every offline wandb run in a run folder, from wandb's LevelDB-style log files."""
    from wandb.proto.wandb_internal_pb2 import Record

    block, header = 32768, 7
    for path in sorted(folder.glob("wandb/offline-*/*.wandb")):
        content, position, pending = path.read_bytes(), header, b""
        while position + header <= len(content):
            if -position % block < header:
                position += -position % block
            _, length, kind = struct.unpack_from("<IHB", content, position)
            pending += content[position + header : position + header + length]
            position += header + length
            if kind in (1, 4):  # A whole record, or the last part of one.
                yield Record.FromString(pending)
                pending = b""


def wandb_history(folder):
    return [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in wandb_records(folder)
        if record.HasField("history")
    ]
