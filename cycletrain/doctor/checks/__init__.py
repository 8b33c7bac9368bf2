"""One file for each family of faults. A check sees records and graphs, never the script's source."""
