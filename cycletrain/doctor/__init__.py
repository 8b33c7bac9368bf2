"""Watches someone's training loop, and says what is wrong with its gradients."""
