"""Every use of a private or unpromised part of JAX, XLA or Flax."""
