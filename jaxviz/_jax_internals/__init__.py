"""Every use of a private or unpromised part of JAX, jaxlib, XLA or Flax.

That is a name with an underscore, anything in jaxlib, and behaviour that no manual describes.
JAX's modules for extensions, such as `jax.extend`, are used directly by the rooms that need them.

Each use says what JAX does, why we need it and what was chosen, and has a test that fails when JAX
changes it. A private module is imported inside the function that needs it, so a renamed name breaks
that one feature and never `import jaxviz`. Nothing here imports another room.
"""
