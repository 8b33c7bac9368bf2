"""Lightning callbacks: all that happens around a training step."""
