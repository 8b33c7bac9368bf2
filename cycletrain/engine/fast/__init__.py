"""Tracing and capturing a step, and the check that it passes first."""
