"""A network as an ONNX graph for any image size, which has been run and compared before it is handed over."""

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from cycletrain.config.settings import FORMAT_VERSION
from cycletrain.errors import Refusal, first_line
from cycletrain.evaluation.resizer import Resizer
from cycletrain.images.pixels import to_tensor
from cycletrain.inference.onnx_layers import LumaInColour, PaddedToFit
from cycletrain.inference.probes import SIZES, TOLERANCE, gap_in_levels, probe
from cycletrain.networks import RRDB, Spandrel
from cycletrain.runs.weights import SavedNetwork

logger = logging.getLogger(__name__)

# onnxruntime 1.17, which chaiNNer pins, reads up to opset 20 and IR version 9.
_OPSET, _IR_VERSION = 18, 8
_FATAL, _STDOUT = 4, 1
# In LR pixels. No usual window divides both sides, so a network's own padding is recorded. No padding makes
# it square, at which DAT and its kin would take a stored mask.
_TRACED = 33, 67
_AXES = {0: "batch", 2: "height", 3: "width"}
_SAME_IN_A_BATCH = 0.005


def to_onnx(network: nn.Module, saved: SavedNetwork) -> bytes:
    """Return a graph that takes RGB and gives what `upscale` or `downscale` would, or refuse."""
    enlarges = saved.role == "generator"
    unit = 1 if enlarges else saved.scale
    resizer = Resizer(saved.scale, enlarges, network, saved.color)
    cases = []
    for height, width in (_TRACED, *SIZES):
        picture = probe(height * unit, width * unit)
        try:
            cases.append((to_tensor(picture, "rgb"), resizer.in_colour(picture)))
        except Refusal as refusal:
            if (height, width) != SIZES[-1]:  # A network may have a least size.
                raise Refusal(f"The {saved.role} cannot be written as ONNX: {refusal}.") from refusal

    if isinstance(network, Spandrel) and not (sizes := network.sizes).none:
        network = PaddedToFit(network, saved.scale, sizes.multiple_of, sizes.minimum, sizes.square)
    elif isinstance(network, RRDB) and network.fold > 1:
        network = PaddedToFit(network, saved.scale, multiple=4)
    if saved.color == "luma":
        network = LumaInColour(network, saved.scale, enlarges=enlarges)
    causes: list[str] = []
    # The tracer follows windows and masks, in seconds. torch.export follows sizes that Python computes with.
    for record in (_traced, _exported):
        if causes:
            logger.info("Tracing gave no graph for every size. Trying torch.export, which can take minutes.")
        try:
            with _quietly(), torch.no_grad():
                model = record(network.eval(), cases[0][0])
            return _checked(_labelled(model, saved), cases[1:])
        except Exception as error:  # The exporters and the runtime each have many errors of their own.
            causes.append(first_line(error.__cause__ or error)[:200].rstrip("."))
    raise Refusal(
        f"The {saved.role} cannot be written as ONNX that matches PyTorch at every size. Export to "
        f".safetensors or .pth instead. The cause: {'; and '.join(dict.fromkeys(causes))}."
    )


def _traced(network: nn.Module, images: Tensor) -> Any:
    import onnx

    buffer = io.BytesIO()
    torch.onnx.export(
        network,
        (images,),
        buffer,  # type: ignore[arg-type]
        input_names=["input"],
        output_names=["output"],
        dynamic_axes={"input": _AXES},
        opset_version=_OPSET,
        dynamo=False,
    )
    return onnx.load_from_string(buffer.getvalue())


def _exported(network: nn.Module, images: Tensor) -> Any:
    program = torch.onnx.export(
        network,
        (images.repeat(2, 1, 1, 1),),  # It would take a size of 1 for a constant.
        input_names=["input"],
        output_names=["output"],
        dynamic_shapes=(_AXES,),
        opset_version=_OPSET,
        dynamo=True,
    )
    assert program is not None
    return program.model_proto


def _labelled(model: Any, saved: SavedNetwork) -> Any:
    """Give the graph our metadata and an IR version that older runtimes read."""
    import onnx

    graph = model.graph
    # These notes are all that the exporter uses of IR version 10, and they hold this computer's paths.
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    model.ir_version = _IR_VERSION
    # Tools read the channels from the output's shape, which the exporters often leave unknown.
    shape: list[str | int] = ["batch", 3, "output_height", "output_width"]
    graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, shape))
    facts = {
        "format_version": FORMAT_VERSION,
        "role": saved.role,
        "scale": saved.scale,
        "color": "rgb",
        **({"bug": saved.bug} if saved.bug else {}),
    }
    onnx.helper.set_model_props(model, {key: str(value) for key, value in facts.items()})
    return model


def _checked(model: Any, cases: list[tuple[Tensor, Tensor]]) -> bytes:
    """Serialise a graph that gives each case's output. One that mixes up a batch gets a batch size of 1."""
    import onnxruntime  # type: ignore[import-untyped]

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL  # It would print each error as well as raise it.
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )

    def run(images: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {"input": images.numpy()})[0])

    worst = 0.0
    for images, expected in cases:
        worst = max(worst, gap_in_levels(run(images), expected))
        if worst > TOLERANCE:
            raise ValueError(f"it is {worst:.1f} levels off at {images.shape[3]}x{images.shape[2]}")
    images = cases[0][0]
    batch = [images, 1 - images, images.flip(2)]
    try:
        takes_batches = gap_in_levels(run(torch.cat(batch)), torch.cat([*map(run, batch)])) < _SAME_IN_A_BATCH
    except Exception:  # The runtime's errors share no other base.
        takes_batches = False
    if not takes_batches:
        for value in (*model.graph.input, *model.graph.output):
            value.type.tensor_type.shape.dim[0].dim_value = 1
        logger.info("This network's ONNX takes one image at a time.")
    logger.info("In onnxruntime it differs from PyTorch by at most %.1g of an 8-bit level.", worst)
    content: bytes = model.SerializeToString()
    return content


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports its stages, and every optional library that it misses."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    # When the tracer fails, its C++ side prints the whole graph.
    stdout, nowhere = os.dup(_STDOUT), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, _STDOUT)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        os.dup2(stdout, _STDOUT)
        os.close(stdout)
        os.close(nowhere)
        logging.disable(disabled)
