#!/usr/bin/env python
"""Print the table of kinds in docs/bugs.md, from the catalogue."""

from cycletrain.bugs import catalogue
from cycletrain.doctor.findings import KINDS

print("| Kind | Bug, linked to its report | What goes wrong | Fix | Doctor |\n|---|---|---|---|---|")
for bug in catalogue():
    detected = "Yes" if bug.kind in KINDS else "No"
    print(f"| `{bug.kind}` | [{bug.name}]({bug.report}) | {bug.summary} | {bug.fix} | {detected} |")
