"""Composing a config, checking it, and deciding what a saved one may name."""
