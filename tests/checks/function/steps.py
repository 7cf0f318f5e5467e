"""A table of healthy train steps, each with faults planted in how it combines its gradients."""

import itertools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from tests.checks.function import models
from tests.helpers import mesh_of

BATCH = 32
OPTIMIZERS = {
    "sgd": lambda: optax.sgd(1e-4),
    "adam": lambda: optax.chain(optax.clip_by_global_norm(10.0), optax.adamw(1e-3)),
    "adafactor": lambda: optax.adafactor(1e-3, min_dim_size_to_factor=8),
    "muon": lambda: optax.contrib.muon(1e-3),
}
# What each version of a step does to a gradient. Under jit, the compiler adds the collective.
COMBINE = {
    "shard_map": {
        "healthy": lambda g: jax.lax.pmean(g, "data"),
        "psum for pmean": lambda g: jax.lax.psum(g, "data"),
        "no pmean": lambda g: g,
    },
    "jit": {
        "healthy": lambda g: g,
        "8 times too large": lambda g: 8 * g,
        "negated": lambda g: -g,
    },
}


class Row(NamedTuple):
    library: str
    family: str
    optimizer: str
    precision: str
    style: str

    def __str__(self):
        return "-".join(self)

    @property
    def dtype(self):
        return jnp.bfloat16 if self.precision == "mixed" else jnp.float32

    @property
    def axis(self):
        return "data" if self.style == "shard_map" else None

    @property
    def mesh(self):
        return mesh_of({"data": 8} if self.axis else {"data": 4, "model": 2})

    @property
    def faults(self):
        return list(COMBINE[self.style])[1:]

    def build(self, seed=0):
        """The step's arguments, and a function that makes a version of the step."""
        generator = np.random.default_rng(seed)
        x = models.inputs(self.family, generator, BATCH)
        labels = generator.integers(models.CLASSES, size=BATCH, dtype="int32")
        state, make = BUILDERS[self.library](self, OPTIMIZERS[self.optimizer](), x, seed)
        batch = jax.device_put((x, labels), NamedSharding(self.mesh, P("data")))
        return (*state, *batch), lambda version: make(COMBINE[self.style][version])

    def check(self, args, make, version):
        # A compiler's step computes the same on one device, fault and all, so it needs a reference.
        needs_reference = self.style == "jit" and version != "healthy"
        reference = make("healthy") if needs_reference else None
        return jv.check_function(make(version), *args, reference=reference)

    def wrong_verdicts(self, faults):
        """Which of the healthy step and these faults `check_function` judges wrongly."""
        args, make = self.build()
        wrong = [] if self.check(args, make, "healthy").ok else ["healthy"]
        # Replicas that differ would give a fault away too, but the comparison must find it.
        return wrong + [fault for fault in faults if not self.check(args, make, fault).mismatches]


def place(row, tree):
    """Replicas for a shard_map. Under jit, FSDP and tensor parallelism where they divide."""

    def put(x):
        spec = P()
        if not row.axis and x.ndim >= 2 and x.shape[-1] % 2 == 0:
            spec = P(*[None] * (x.ndim - 2), None if x.shape[-2] % 4 else "data", "model")
        return jax.device_put(x, NamedSharding(row.mesh, spec))

    return jax.tree.map(lambda x: put(x) if eqx.is_array(x) else x, tree)


def cross_entropy(row, logits, labels):
    if not row.axis:
        logits = jax.lax.with_sharding_constraint(logits, NamedSharding(row.mesh, P("data")))
    logits = logits.astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def over_shards(row, fn, shard_map=jax.shard_map, states=1):
    """`fn(*states, x, labels)` on each shard of the batch, if the row uses a shard_map."""
    if not row.axis:
        return fn
    in_specs = (*[P()] * states, P("data"), P("data"))
    return shard_map(fn, mesh=row.mesh, in_specs=in_specs, out_specs=P(), check_vma=False)


def mean_loss(row, loss):
    return jax.lax.pmean(loss, row.axis) if row.axis else loss


def linen_step(row, tx, x, seed):
    model = models.LINEN[row.family](row.dtype, row.axis)

    @jax.jit
    def init(key):
        stats = model.init(key, x)
        params = stats.pop("params")
        return {"params": params, "stats": stats, "opt": tx.init(params)}

    def make(combine):
        def step(state, x, labels):
            def loss_of(params):
                variables = {"params": params, **state["stats"]}
                logits, stats = model.apply(variables, x, mutable=["batch_stats"])
                return cross_entropy(row, logits, labels), stats

            (loss, stats), grads = jax.value_and_grad(loss_of, has_aux=True)(state["params"])
            updates, opt = tx.update(jax.tree.map(combine, grads), state["opt"], state["params"])
            params = optax.apply_updates(state["params"], updates)
            return {"params": params, "stats": stats, "opt": opt}, mean_loss(row, loss)

        return jax.jit(over_shards(row, step), donate_argnums=0)

    return [place(row, init(jax.random.key(seed)))], make


def nnx_step(row, tx, x, seed):
    @nnx.jit
    def init():
        model = models.NNX[row.family](row.dtype, row.axis, nnx.Rngs(seed))
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    def make(combine):
        def step(model, optimizer, x, labels):
            loss, grads = nnx.value_and_grad(lambda m: cross_entropy(row, m(x), labels))(model)
            optimizer.update(model, jax.tree.map(combine, grads))
            return mean_loss(row, loss)

        return nnx.jit(over_shards(row, step, nnx.shard_map, states=2))

    state = init()
    nnx.update(state, place(row, nnx.state(state)))
    return state, make


def equinox_step(row, tx, x, seed):
    @eqx.filter_jit
    def init(key):
        model = models.EQUINOX[row.family](key)
        return model, tx.init(eqx.filter(model, eqx.is_array))

    def cast(tree):
        return jax.tree.map(lambda x: x.astype(row.dtype) if eqx.is_inexact_array(x) else x, tree)

    def make(combine):
        @eqx.filter_jit
        def step(model, opt, x, labels):
            params, static = eqx.partition(model, eqx.is_array)

            def gradients(params, x, labels):
                def loss_of(params):
                    logits = jax.vmap(eqx.combine(cast(params), static))(cast(x))
                    return cross_entropy(row, logits, labels)

                loss, grads = jax.value_and_grad(loss_of)(params)
                return mean_loss(row, loss), jax.tree.map(combine, grads)

            loss, grads = over_shards(row, gradients)(params, x, labels)
            updates, opt = tx.update(grads, opt, params)
            return eqx.apply_updates(model, updates), opt, loss

        return step

    return place(row, init(jax.random.key(seed))), make


BUILDERS = {"linen": linen_step, "nnx": nnx_step, "equinox": equinox_step}


def _rows():
    """Each model three times, so that every family meets every optimizer, precision and style."""
    settings = list(itertools.product(("float32", "mixed"), COMBINE))
    for i, library in enumerate(BUILDERS):
        for j, family in enumerate(models.FAMILIES):
            for k in range(3):
                optimizer = list(OPTIMIZERS)[(i + j + k) % 4]
                yield Row(library, family, optimizer, *settings[(2 * i + 3 * k + j // 2) % 4])


TABLE = list(_rows())
