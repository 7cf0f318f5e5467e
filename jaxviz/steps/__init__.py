"""Compiling a step for devices that are not there, and reading what XLA made of it."""
