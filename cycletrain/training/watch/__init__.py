"""What happens between steps: validation, logs, progress and stopping."""
