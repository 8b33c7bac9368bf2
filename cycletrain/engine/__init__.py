"""Gradients and updates for several optimisers. Nothing here knows of images."""
