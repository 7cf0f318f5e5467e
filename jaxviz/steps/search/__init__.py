"""Trying many meshes, and ranking them."""
