"""What the doctor found, as text and as JSON."""

import dataclasses
import json
import os
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cycletrain.doctor.findings import Finding
from cycletrain.doctor.ledger import Ledger, listing
from cycletrain.doctor.places import telling_part

_WIDTH = 110


@dataclass(frozen=True)
class Report:
    findings: list[Finding]
    ignored: int
    steps: int
    routes: list[str]
    notes: list[str]
    failure: str | None
    """Why the lack of a finding would not mean that the loop is right."""
    untested: Sequence[str] = ()
    """What these steps gave no occasion for."""

    def json(self) -> str:
        content: dict[str, object] = {"findings": [dataclasses.asdict(each) for each in self.findings]}
        return json.dumps(content | ({"error": self.failure} if self.failure else {}), indent=2) + "\n"

    def __str__(self) -> str:
        blocks = [f"cycletrain doctor watched {_count(self.steps, 'optimiser step')}."]
        if self.routes:
            blocks.append("\n".join(["Which backward fed which optimiser:", *self.routes]))
        for each in self.findings:
            heading = f"{_short(each.file)}:{each.line}: {each.severity}: {each.kind}"
            blocks.append("\n".join([heading, _wrapped(each.message), _wrapped(f"Fix: {each.fix}")]))
        blocks += [textwrap.fill(f"Note: {note}", _WIDTH) for note in self.notes]
        if self.untested and not self.findings and not self.failure:
            blocks.append("\n".join(["Not checked:", *map(_wrapped, self.untested)]))
        errors = sum(each.severity == "error" for each in self.findings)
        verdict = [self.failure] if self.failure else []
        if self.findings:
            verdict.append(
                f"Found {_count(errors, 'error')} and {_count(len(self.findings) - errors, 'warning')}."
            )
        elif not self.failure:
            verdict.append("No faults found.")
        if self.ignored:
            verdict.append(f"{_count(self.ignored, 'finding')} ignored.")
        return "\n\n".join([*blocks, textwrap.fill(" ".join(verdict), _WIDTH)])


def route_lines(ledger: Ledger) -> list[str]:
    rows = []
    # One that never stepped, and whose weights another has, was only made to be thrown away.
    stepped = [owner for owner in ledger.owners if owner.last_step]
    owners = [
        one for one in ledger.owners if one in stepped or not any(one.bits & two.bits for two in stepped)
    ]
    for stack, route in ledger.routes.items():
        parts, covered = [f"{owner} ({count}x)" for owner, count in route.used.items()], 0
        for owner in route.used:
            covered |= owner.bits
        text = ", ".join(parts) or "no step"
        unused = [owner for owner in owners if owner.bits & route.fed & ~covered]
        if unused:
            text += f"; also reaches {', '.join(map(str, unused))}, which did not use it"
        if loose := [weight for weight in ledger.with_bits(route.fed) if not weight.owners]:
            text += f"; also reaches {listing(loose)}, in no optimiser"
        rows.append((telling_part(stack, list(ledger.routes)), text))
    width = max((len(place) for place, _ in rows), default=0)
    return [f"  {place:{width}}  ->  {text}" for place, text in rows]


def _wrapped(text: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)


def _short(file: str) -> str:
    return os.path.relpath(file) if Path(file).is_relative_to(Path.cwd()) else file


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
