"""This machine, the accelerators that a mesh is designed for, and how long their links take."""
