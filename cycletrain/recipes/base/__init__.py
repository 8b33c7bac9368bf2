"""What recipes are built on."""
