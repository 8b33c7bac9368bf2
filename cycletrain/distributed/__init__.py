"""Several processes on one run: starting them, what they tell each other, and noticing when one is lost."""
