"""Composing a config, checking it, migrating a stored one, and deciding which code that may name."""
