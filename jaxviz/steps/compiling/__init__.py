"""Compiling a lowered step with XLA, in a process of its own."""
