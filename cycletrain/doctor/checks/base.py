"""The moments at which a check is asked to look."""

from collections.abc import Iterable

from torch.utils.hooks import RemovableHandle

from cycletrain.doctor.findings import Findings
from cycletrain.doctor.graph import Graph
from cycletrain.doctor.ledger import Ledger
from cycletrain.doctor.records import Backward, Step


class Check:
    def __init__(self, ledger: Ledger, findings: Findings) -> None:
        self.ledger, self.findings = ledger, findings
        self.notes: list[str] = []
        """What the user should know that is not a finding."""

    def before_backward(self, backward: Backward, graph: Graph) -> Iterable[RemovableHandle] | None:
        """Hooks that it returns are removed after the backward."""
        return None

    def after_backward(self, backward: Backward, graph: Graph) -> None:
        """The weights' feeds are up to date."""

    def failed(self, backward: Backward, graph: Graph, error: Exception) -> None:
        """The backward raised."""

    def step(self, step: Step) -> None:
        """Before the step's feeds count as used."""

    def finish(self, *, ran_to_end: bool) -> None:
        """`ran_to_end` is false if there were, or would have been, steps that the doctor did not see."""
