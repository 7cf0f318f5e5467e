"""Slurm scripts, a task's environment, and the launch check."""
