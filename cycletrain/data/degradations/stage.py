"""What every stage of a pipeline has."""

from torch import Tensor, nn

from cycletrain.data.degradations.canvas import Canvas
from cycletrain.data.degradations.chance import parse_probability
from cycletrain.data.draws import Draws


class Stage(nn.Module):
    """Acts on a sample with `probability`, but never if the earlier stage named `unless` acted on it."""

    def __init__(self, probability: float, unless: str | None) -> None:
        super().__init__()
        self.probability = parse_probability(f"{type(self).__name__}'s probability", probability)
        self.unless = unless

    @property
    def always(self) -> bool:
        return self.probability == 1 and self.unless is None

    def forward(self, canvas: Canvas, draws: Draws, chosen: Tensor) -> Canvas:
        """Samples that are not `chosen` (N x 1) come back as they were."""
        raise NotImplementedError

    def spread(self, pitch: float, scale: int) -> tuple[float, float]:
        """How far it smears a point, as a standard deviation, and the typical pitch that it leaves.

        Both are in HR pixels. The pitch is the distance from one pixel of the image to the next.
        """
        return 0, pitch
