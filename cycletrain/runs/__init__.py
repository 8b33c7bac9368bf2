"""Building a run from its config, and everything that a run reads and writes."""
