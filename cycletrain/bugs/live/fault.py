"""What all injected bugs share: standing in for the Updater's calls, and saying how a loud one ended."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.amp import GradScaler

from cycletrain.bugs.live import Struck
from cycletrain.errors import Refusal
from cycletrain.patching import replaced


class Fault:
    """A subclass overrides `backward`, `step` or `install`, and sets `has_struck` when it acts."""

    needs = "a recipe that steps through self.updater"

    def __init__(self, name: str, recipe: Any, steps: int) -> None:
        self.name, self.recipe, self.updater, self.steps = name, recipe, recipe.updater, steps
        self.right_backward, self.right_step = recipe.updater.backward, recipe.updater.step
        self.networks: dict[str, nn.Module] = {
            each: recipe.network_setups[each].network for each in recipe.owned_optimizers
        }
        self.has_struck = False
        self.step_number = 0
        self._calls: list[str] = []

    def install(self) -> None:
        """Wrap whatever else the bug lives in, until the step ends."""

    def backward(self, loss: Tensor, *owners: str, retain_graph: bool = False) -> None:
        self.right_backward(loss, *owners, retain_graph=retain_graph)

    def step(self) -> Any:
        return self.right_step()

    @contextmanager
    def injected(self, step: int) -> Iterator[None]:
        self.step_number, self._calls = step, []
        with ExitStack() as self.until_the_step_ends:
            self.replace(self.updater, "backward", self._noted_backward)
            self.replace(self.updater, "step", self.step)
            self.install()
            yield

    def replace(self, owner: object, name: str, value: object) -> None:
        self.until_the_step_ends.enter_context(replaced(owner, name, value))

    def wrap_term(
        self, term: Any, around: Callable[[Callable[..., Tensor], tuple[Tensor, ...]], Tensor]
    ) -> None:
        compute = term.forward

        def forward(*images: Tensor) -> Tensor:
            self.has_struck = True
            return around(compute, images)

        self.replace(term, "forward", forward)

    def term_of(self, network: str, *losses: str) -> list[Any]:
        """The first of its terms by these classes of loss, or else its last term. Nothing if it has none."""
        terms = self.recipe.network_setups[network].terms if network in self.networks else []
        preferred = [term for loss in losses for term in terms if type(term.loss).__name__ == loss]
        return (preferred or terms[::-1])[:1]

    def parameters(self, network: str) -> list[Tensor]:
        return [each for each in self.networks[network].parameters() if each.requires_grad]

    def layers(self, network: str) -> list[nn.Module]:
        """Those that have a weight matrix or kernel of their own."""
        return [
            module
            for module in self.networks[network].modules()
            if any(each.dim() > 1 and each.requires_grad for each in module.parameters(recurse=False))
        ]

    @property
    def pending(self) -> list[str]:
        return [name for name in self.networks if name in self.updater._pending]

    def lend_a_loss_scale(self) -> None:
        """fp16's first, where the run has none. It is a power of two, so it alone changes no bit."""
        if self.updater._scaler is None:
            self.replace(self.updater, "_scaler", GradScaler(self.recipe.device.type))

    def end(self, what: str) -> NoReturn:
        raise Struck(f"bug={self.name} ended the run at step {self.step_number + 1}. {what}")

    def _noted_backward(self, loss: Tensor, *owners: str, retain_graph: bool = False) -> None:
        caller = traceback.extract_stack(limit=2)[0]
        call = f"the backward for {' and '.join(owners)} ({Path(caller.filename).name}:{caller.lineno})"
        try:
            self.backward(loss, *owners, retain_graph=retain_graph)
        except Refusal:
            raise
        except (RuntimeError, AttributeError, ValueError) as error:
            own = error.__cause__ or error  # PyTorch's words, not the Updater's advice.
            earlier = f"\nThe cause is earlier, in {self._calls[-1]}: {self.blame}" if self._calls else ""
            self.end(f"In {call}, PyTorch raised\n{type(own).__name__}: {own}{earlier}")
        self._calls.append(call)

    blame = "the bug struck there."
    """What the earlier backward did, for a loud bug's message."""
