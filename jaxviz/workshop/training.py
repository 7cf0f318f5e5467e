"""Notebook 07: the training step that it plans for."""

from jaxviz.models.training import abstract_state, init, make_step

__all__ = ["abstract_state", "init", "make_step"]
