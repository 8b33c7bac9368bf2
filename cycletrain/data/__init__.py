"""Finding, pairing and sampling training images."""
