"""A network as an ONNX graph for any image size, which has been run and compared before it is handed over."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from cycletrain.config.settings import FORMAT_VERSION
from cycletrain.errors import Refusal, first_line
from cycletrain.evaluation.protocol import network_output
from cycletrain.images.pixels import CHANNELS
from cycletrain.runs.weights import SavedNetwork

logger = logging.getLogger(__name__)

_OPSET = 18
_FATAL = 4
_TOLERANCE = 0.25 / 255
# Batch, height and width in LR pixels.
_TRACED, _CHECKED = (2, 32, 48), ((1, 37, 29), (3, 16, 64))


def to_onnx(network: nn.Module, saved: SavedNetwork) -> bytes:
    import onnx
    import onnxruntime  # type: ignore[import-untyped]

    unit = 1 if saved.role == "generator" else saved.scale

    def images(count: int, height: int, width: int) -> Tensor:
        shape = count, CHANNELS[saved.color], height * unit, width * unit
        return torch.rand(shape, generator=torch.Generator().manual_seed(0))

    try:
        network_output(network, images(*_TRACED), saved.color)  # Some networks fuse layers at a first call.
        with _quietly():
            program = torch.onnx.export(
                network.eval(),
                (images(*_TRACED),),
                input_names=["input"],
                output_names=["output"],
                dynamic_shapes=({0: "batch", 2: "height", 3: "width"},),
                opset_version=_OPSET,
                dynamo=True,
            )
        assert program is not None
        model = program.model_proto
        # The exporter notes where each node came from, with the paths of this computer's files.
        for node in model.graph.node:
            node.ClearField("metadata_props")
        facts = {
            "format_version": FORMAT_VERSION,
            "role": saved.role,
            "scale": saved.scale,
            "color": saved.color,
            **({"bug": saved.bug} if saved.bug else {}),
        }
        onnx.helper.set_model_props(model, {key: str(value) for key, value in facts.items()})
        content: bytes = model.SerializeToString()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL  # It would print each error as well as raise it.
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        worst = 0.0
        for batch in (images(*shape) for shape in _CHECKED):
            found = torch.from_numpy(session.run(None, {"input": batch.numpy()})[0])
            expected = network_output(network, batch, saved.color)
            torch.testing.assert_close(found, expected, rtol=_TOLERANCE, atol=_TOLERANCE)
            worst = max(worst, float((found - expected).abs().max()))
    except Exception as error:  # The exporter and the runtime each have many errors of their own.
        raise Refusal(
            f"The {saved.role} cannot be written as ONNX that matches PyTorch at every size. That is usual "
            "for networks that pad or make windows by the image's size. Export to .safetensors instead. "
            f"The cause: {first_line(error.__cause__ or error)[:200]}."
        ) from error
    logger.info("In onnxruntime it differs from PyTorch by at most %.1g of full scale.", worst)
    return content


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports its stages, and every optional library that it misses."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(disabled)
