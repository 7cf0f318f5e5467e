"""Traffic of a gradient step under presets, against Megatron's rules written by hand.

Run `python -m benchmarks.presets` from the repository's root. The figures are dry runs.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from tests.planning.architectures import ARCHITECTURES, SIZES, megatron, tree_of

Layouts = dict[str, str]
Params = dict[str, Array]
Weights = list[tuple[Array, str]]

MODELS = (
    "flax",
    "flat, scanned",
    "gemma",
    "gemma, experts",
    "qwen, scanned",
    "maxtext, scanned",
    "hub, fused experts",
    "no names",
    "no names, scanned experts",
)
SETTINGS = {
    "tensor parallel": {"data": 2, "expert": 4, "model": 4},
    "fsdp + tensor parallel": {"data": 2, "fsdp": 2, "expert": 4, "model": 4},
}


def project(x: Array, weight: Array, layout: str) -> Array:
    """`x` through a weight that reads the model's width, with the result's dimensions last."""
    return jnp.tensordot(x, weight, (-1, layout.index("d")))


def attend(x: Array, inward: Weights, out: Array, out_layout: str) -> Array:
    heads = []
    for weight, layout in inward:
        y = project(x, weight, layout)
        parts = jnp.unstack(y, axis=2) if layout[0] in "23" else [y]
        heads += [part.reshape(*x.shape[:2], -1, SIZES["k"]) for part in parts]
    y = jax.nn.dot_product_attention(heads[0], heads[1], heads[-1])
    out = jnp.moveaxis(out, out_layout.index("d"), -1)
    return jnp.tensordot(y.reshape(*x.shape[:2], *out.shape[:-1]), out, out.ndim - 1)


def feed_forward(x: Array, weights: Weights) -> Array:
    """Every expert sees every token here, which leaves the weights' specs as the only cause."""
    *ups, (down, down_layout) = sorted(weights, key=lambda pair: "U" not in pair[1])
    hidden = 1
    for weight, layout in ups:
        y = jax.nn.gelu(project(x, weight, layout))
        if "U" in layout:  # Gate and up are interleaved.
            y = y.reshape(*y.shape[:-1], -1, 2).prod(-1)
        hidden *= y.prod(2 + layout.index("2")) if "2" in layout else y
    down = jnp.moveaxis(down, down_layout.index("d"), -1)
    return jnp.tensordot(hidden, down, down.ndim - 1)


def loss(layouts: Layouts, params: Params, batch: Array) -> Array:
    def layer(x: Array, weights: Params) -> tuple[Array, None]:
        pairs = [(weights[path], text.replace("l", "")) for path, text in layouts.items()]
        attention = [pair for pair in pairs if set(pair[1]) & set("HGQJ")]
        x += attend(x, attention[:-1], *attention[-1])
        if dense := [pair for pair in pairs if set(pair[1]) & set("FEU")]:
            x += feed_forward(x, dense)
        return x, None

    if any("l" in text for text in layouts.values()):
        stacks = {path: jnp.moveaxis(params[path], layouts[path].index("l"), 0) for path in layouts}
        return jax.lax.scan(layer, batch, stacks)[0].var()
    return layer(batch, params)[0].var()


def by_hand(layouts: Layouts, mesh: dict[str, int]) -> jv.Plan:
    """With FSDP, the width is split as in MaxText."""
    rules = {"batch": P(tuple(axis for axis in mesh if axis != "model"))}
    for path, spec in megatron(layouts).items():
        entries = list(spec)
        if "fsdp" in mesh:
            entries[layouts[path].index("d")] = "fsdp" if "expert" in spec else ("fsdp", "expert")
        rules[f"params/{path}"] = P(*entries)
    return jv.Plan(mesh, rules)


def traffic(step: jv.Step, plan: jv.Plan) -> int:
    run = jv.dry_run(step, plan=plan, compiler="cpu")
    return sum(collective.bytes * collective.count for collective in run.collectives)


def descend(layouts: Layouts, params: Params, batch: Array) -> Params:
    grads = jax.grad(loss, 1)(layouts, params, batch)
    return jax.tree.map(jnp.subtract, params, grads)


def main() -> None:
    batch = jax.ShapeDtypeStruct((32, 256, SIZES["d"]), "float32")
    for name in MODELS:
        layouts = {
            path: text
            for path, text in ARCHITECTURES[name].items()
            if set(text) & set("HGQJFEU") or text.replace("l", "") in ("dx", "xd")
        }
        step = jv.Step(partial(descend, layouts), tree_of(layouts), batch, donate_argnums=0)
        for preset, mesh in SETTINGS.items():
            ours = traffic(step, jv.Plan.preset(preset, step, mesh))
            ratio = ours / traffic(step, by_hand(layouts, mesh))
            print(f"{name:28} {preset:24} {ours / 2**20:8.1f} MiB  {ratio:.2f}x", flush=True)


if __name__ == "__main__":
    main()
