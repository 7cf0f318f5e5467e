"""Running the code that a finding's fix spells out, as a user who pastes it would."""

import ast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import jaxviz as jv

IMPORTS = {"jax": jax, "jnp": jnp, "np": np, "jv": jv}
IMPORTS |= {"NamedSharding": NamedSharding, "P": PartitionSpec}


def code_in(finding, start):
    """The shortest expression in the fix that begins with `start` and ends with a bracket."""
    text = finding.fix[finding.fix.index(start) :]
    for end in range(len(start), len(text) + 1):
        if text[end - 1] in ")}":
            try:
                ast.parse(text[:end], mode="eval")
            except SyntaxError:
                continue
            return text[:end]
    raise AssertionError(f"No whole expression starts with {start!r} in: {finding.fix}")


def pasted(finding, start, **variables):
    """The value of that expression, among the user's variables."""
    return eval(code_in(finding, start), IMPORTS | variables)
