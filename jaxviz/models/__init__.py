"""Example models and their training step."""
