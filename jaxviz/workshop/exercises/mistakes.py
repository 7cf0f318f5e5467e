"""Name the mistake in a wrong `shard_map` body, from how it behaves.

`run(*arrays)` gives every device's result, indexed by (data, model). `axes` are the mesh axes
that the body names. A mistake that is not recognised gives None.
"""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from jaxviz.workshop.exercises.common import MESH

Run = Callable[..., np.ndarray]


def in_mean(run: Run, axes: Collection[str], loss: np.ndarray, mask: np.ndarray) -> str | None:
    got = run(loss, mask)
    if not np.allclose(run(loss + 100 * (1 - mask), mask), got, equal_nan=True):
        return "The loss on the padding reaches your result. Multiply the loss by the mask."
    if "model" in axes and "data" not in axes:
        return (
            "'model' is the wrong axis: devices along it hold copies of the same rows. "
            "The other rows are along 'data'."
        )
    # A row for each device along 'data'.
    sums = (loss * mask).reshape(MESH["data"], -1).sum(axis=1, keepdims=True)
    counts = mask.reshape(MESH["data"], -1).sum(axis=1, keepdims=True)
    right, means = sums.sum() / counts.sum(), sums / counts
    padding = "You divide by a count that includes the padding. The mask's sum counts the tokens."
    mixed = "You mix psum and pmean. Use the same one for the losses and for the counts."
    per_row = sums.sum() / len(loss)
    slips = [
        ("Each device has the mean of its own rows only. They must exchange something.", means),
        ("That is the mean of the devices' means, but their token counts differ.", means.mean()),
        ("That is the sum of the devices' means. Add up first, and divide last.", means.sum()),
        (padding, sums.sum() / loss.size),
        (padding, sums.sum() / loss.size * MESH["data"]),
        (padding, sums / loss.size * MESH["data"]),
        ("That is the total loss. Divide it by the number of tokens.", sums.sum()),
        ("That divides by the number of rows. The mask's sum counts the tokens.", per_row),
        ("You divide by one device's tokens. Add up the counts too.", sums.sum() / counts),
        ("You add up the counts, but not the losses. Add up both.", sums / counts.sum()),
        (mixed, right * MESH["data"]),
        (mixed, right / MESH["data"]),
    ]
    if "model" in axes:
        twice = "Devices along 'model' hold copies, so a sum over 'model' counts everything twice."
        for values in [right, *(values for _, values in slips)]:
            slips += [(twice, values * MESH["model"]), (twice, values / MESH["model"])]
    return next((hint for hint, values in slips if _matches(got, values)), None)


def in_mlp(
    run: Run, axes: Collection[str], x: np.ndarray, up: np.ndarray, down: np.ndarray
) -> str | None:
    if "data" in axes:
        return (
            "'data' is the wrong axis: devices along it work on different rows of x, which must "
            "not be mixed. The weights are split along 'model'."
        )
    got = run(x, up, down)
    if not _matches(got, got[:, :1]):
        if "model" in axes:
            return "Devices along 'model' still disagree. Combine their results after both matmuls."
        return "Devices along 'model' disagree: each has only its own part of the result."
    x = x.reshape(MESH["data"], 1, -1, x.shape[-1])
    right = np.maximum(x @ up, 0) @ down
    slips = {
        "That averages the devices' parts. They must be added up.": right / MESH["model"],
        "That adds up along 'model' what was already the whole result.": right * MESH["model"],
        "That is not what the slow function computes: the relu is missing.": x @ up @ down,
        "The relu belongs between the two matmuls.": np.maximum(x @ up @ down, 0),
    }
    return next((hint for hint, values in slips.items() if _matches(got, values)), None)


def _matches(got: np.ndarray, values: Any) -> bool:
    return np.allclose(got, values, rtol=1e-3, atol=1e-3, equal_nan=True)
