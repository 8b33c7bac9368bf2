"""Scoring models by the protocol that papers use."""
