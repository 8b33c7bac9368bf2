"""A run, from its request to its finished folder. `loop.py` has the order of a step."""
