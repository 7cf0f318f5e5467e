"""What each weight does in a transformer, and which dimension each kind of parallelism splits."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from jaxviz.placement import patterns
from jaxviz.placement.records import Placement
from jaxviz.placement.specs import Entries


class Kind(Enum):
    """Megatron pairs QKV with OUT, and UP with DOWN. It splits the dimension between the two."""

    QKV = auto()
    OUT = auto()
    UP = auto()
    DOWN = auto()
    ROUTER = auto()
    VOCABULARY = auto()
    NARROW = auto()  # Splitting it would add a collective, and save next to nothing.
    VECTOR = auto()
    CACHE = auto()
    UNKNOWN = auto()


class Weight(NamedTuple):
    """`name` is the layer's. A transposed weight is stored (out, in), as in PyTorch and Equinox."""

    folder: tuple[str, ...]
    name: str
    shape: tuple[int, ...]
    kind: Kind
    transposed: bool


_PAIRED = (Kind.QKV, Kind.OUT, Kind.UP, Kind.DOWN)
_NAMES = {
    Kind.VECTOR: r"(.*_)?(bias|scale|gamma|sinks)|.*norm.*|ln(_.*|\d*)",
    Kind.CACHE: r"cached_.*",
    Kind.NARROW: r"w?(q|kv)_a(_.*)?|k_pe|lora_.*|wpe|(.*_)?pos(itions?)?(_.*)?|token_type_.*",
    Kind.ROUTER: r"(.*_)?router(_logits)?|shared_expert_gate",
    Kind.VOCABULARY: r"(.*_)?(embed(der|dings?|_tokens)?|wte)|shared|lm_head|logits_dense|unembed",
    Kind.QKV: r"(w_?|to_)?(q|k|v|kv|qkv|query|key|value|query_key_value|c_attn|q_attn)"
    r"(_b)?(_proj|_lin|_einsum)?",
    Kind.OUT: r"(w_?|to_|attn_)?(o|out|output|proj|c_proj|vec)(_proj|_lin|_einsum)?",
    Kind.UP: r"(w[es]?_?)?(up|gate|gate_up|gating)(_proj|_einsum)?"
    r"|wi(_[01])?|w_in|w[13]|c_fc|(fc|lin|linear)_?1|dense_h_to_4h",
    Kind.DOWN: r"(w[es]?_?)?down(_proj)?|w2|(fc|lin|linear)_?2|dense_4h_to_h",
}
_PARTS = re.compile(r"[/.]")
_ARRAY_NAMES = ("kernel", "weight", "w", "quant", "qvalue")
_CACHE = re.compile(r"(\w+_)?cache")
_EXPERTS = re.compile(r"(?<!shared_)expert|moe|(\A|/)we_")
# BERT, GPT-NeoX, Falcon and Phi call a block's last matrix "dense".
_CLOSES_WITH_DENSE = re.compile(r"output|(self_)?(attn|attention)")
_MATRICES_OF_A_BLOCK = 4
_WIDENING = ("c_attn", "c_fc")
_CONV1D = (*_WIDENING, "q_attn", "c_proj")


class Model:
    """The weights of a tree. Repeated layers are one weight."""

    def __init__(self, placement: Placement) -> None:
        read = cache(_read)
        named = []
        for leaf, template in zip(placement, patterns.templates(placement.paths), strict=True):
            # Numbers tell fc1 from fc2, but further up they only count layers.
            ending = tuple(leaf.path.replace(".", "/").rsplit("/", 2)[-2:])
            named.append(read(template, ending, leaf.shape))
        shaped = _by_shape(list(dict.fromkeys(named)))
        self._tables = {x.shape for x in shaped.values() if x.kind is Kind.VOCABULARY}
        self._index(shaped.values())
        settled = {weight: self._settled(known) for weight, known in shaped.items()}
        self._index(settled.values())
        self.weights = [settled[weight] for weight in named]

    def _index(self, weights: Iterable[Weight]) -> None:
        self._under: defaultdict[tuple[str, ...], list[Weight]] = defaultdict(list)
        self._routers: dict[tuple[str, ...], Weight] = {}
        self._unnamed: defaultdict[tuple[str, ...], list[Weight]] = defaultdict(list)
        for weight in weights:
            if weight.kind is Kind.UNKNOWN:
                self._unnamed[weight.folder].append(weight)
            if weight.kind is Kind.ROUTER:
                self._routers[weight.folder] = weight
            if weight.kind in (*_PAIRED, Kind.ROUTER):
                for folder in _ancestors(weight):
                    self._under[folder].append(weight)
        self._kinds = cache(lambda folder: {weight.kind for weight in self._under[folder]})
        self._stack = cache(self._stack_axis)
        self._shared_side = cache(lambda folder: _shared_side(self._unnamed[folder]))

    def _settled(self, weight: Weight) -> Weight:
        """Some names mean different things in different models."""
        if weight.name == "linear" and Kind.UP in self._kinds(weight.folder):  # Gemma
            names = {other.name for other in self._under[weight.folder]}
            return weight._replace(kind=Kind.DOWN) if "gating_einsum" in names else weight
        if weight.kind not in _PAIRED:
            return weight
        others = [other for other in self._under[weight.folder] if other != weight]
        is_table = weight.shape in self._tables or weight.shape[::-1] in self._tables
        if weight.name in ("out", "output") and is_table:  # A head has no query beside it.
            beside = {other.kind for other in others if other.folder == weight.folder}
            return weight if beside else weight._replace(kind=Kind.VOCABULARY)
        if weight.name == "gate" and others:
            has_twin = any(sorted(other.shape) == sorted(weight.shape) for other in others)
            return weight if has_twin else weight._replace(kind=Kind.ROUTER)
        kinds = self._kinds(weight.folder)
        if weight.kind is Kind.OUT and Kind.UP in kinds:
            follows_wi = weight.name == "wo" and any(x.name.startswith("wi") for x in others)
            if follows_wi or Kind.QKV not in kinds:
                weight = weight._replace(kind=Kind.DOWN)
        # GPT-2's Conv1D stores (in, out). nanoGPT and StarCoder store (out, in) under the same
        # names, so the matrices that are known to widen decide.
        widening = [x.shape for x in (weight, *others) if x.name in _WIDENING]
        if weight.name in _CONV1D and any(shape[-2] < shape[-1] for shape in widening):
            weight = weight._replace(transposed=False)
        return weight

    def layer_axis(self, weight: Weight) -> int | None:
        """The dimension along which a scan has stacked this weight's layers, if one has."""
        if len(weight.shape) < 3:
            return None
        blocks = [folder for folder in _ancestors(weight) if Kind.QKV in self._kinds(folder)]
        if not blocks and len(weight.shape) == 3 and self.is_expert(weight):
            return None
        return self._stack(blocks[0] if blocks else weight.folder)

    def _stack_axis(self, block: tuple[str, ...]) -> int | None:
        """All of a stack's weights agree on its length. MaxText puts that second, others first."""
        weights = self._under[block]
        if len(weights) < 2 or any(len(weight.shape) < 3 for weight in weights):
            return None
        # Heads can agree by chance. But (heads, head, width) widens, unlike (layers, in, out).
        outs = [x.shape for x in weights if x.kind is Kind.OUT and len(x.shape) == 3]
        if any(4 * shape[1] <= shape[2] for shape in outs):
            return None
        for axis in (0,) if outs else (0, 1):
            if len({weight.shape[axis] for weight in weights}) == 1:
                return axis
        return None

    def is_expert(self, weight: Weight) -> bool:
        path = "/".join((*weight.folder, weight.name))
        return bool(_EXPERTS.search(path) or self._router(weight.folder))

    def width(self, weight: Weight) -> int | None:
        """The model's width, for feed-forward weights that are stored either way round."""
        if router := self._router(weight.folder):
            return max(router.shape)
        if weight.name == "gating_einsum":
            downs = (x.shape[-1] for x in self._under[weight.folder] if x.kind is Kind.DOWN)
            return next(downs, None)
        return self._shared_side(weight.folder) if weight.kind is Kind.UNKNOWN else None

    def _router(self, folder: tuple[str, ...]) -> Weight | None:
        """A router is beside its experts, or beside their folder."""
        return self._routers.get(folder) or self._routers.get(folder[:-1])


def _read(template: str, ending: tuple[str, ...], shape: tuple[int, ...]) -> Weight:
    parts = [*_PARTS.split(template.lower())[: -len(ending)], *map(str.lower, ending)]
    transposed = parts[-1] == "weight"
    if parts[-1] in _ARRAY_NAMES and len(parts) > 1:
        parts.pop()
    *folder, name = parts
    kind = next((kind for kind, names in _NAMES.items() if re.fullmatch(names, name)), Kind.UNKNOWN)
    if name == "dense" and folder and _CLOSES_WITH_DENSE.fullmatch(folder[-1]):
        kind = Kind.OUT
    if name == "embedding" and folder and re.fullmatch(_NAMES[Kind.NARROW], folder[-1]):
        kind = Kind.NARROW
    if any(map(_CACHE.fullmatch, parts)):
        kind = Kind.CACHE
    if len(shape) < 2:
        kind = Kind.VECTOR
    return Weight(tuple(map(patterns.template, folder)), name, shape, kind, transposed)


def _by_shape(weights: list[Weight]) -> dict[Weight, Weight]:
    """Each weight with the kind that its shape gives away, where its name says nothing.

    Attention is a (width, heads, head) with a (heads, head, width). A router is a
    (width, experts) beside an (experts, width, hidden).
    """
    unnamed = [weight for weight in weights if weight.kind is Kind.UNKNOWN]
    cubes = [weight for weight in unnamed if len(weight.shape) >= 3]
    ends = {weight.shape[-3:] for weight in cubes}
    heads = {(d, h, k) for d, h, k in ends if d > max(h, k) and (h, k, d) in ends}
    sides = {(d, k) for d, _, k in heads}  # Keys and values may have fewer heads.
    routers = set()
    for weight in cubes:
        *stack, experts, inputs, outputs = weight.shape
        for width in (inputs, outputs):
            if experts < width:
                shape = (*stack, width, experts)
                routers |= {(weight.folder, shape), (weight.folder[:-1], shape)}

    found = {weight: weight for weight in weights}
    for weight in unnamed:
        end = weight.shape[-3:]
        if len(end) == 3 and end[::2] in sides and end[0] > end[1]:
            found[weight] = weight._replace(kind=Kind.QKV)
        elif (end[-1], *end[:-1]) in heads:
            found[weight] = weight._replace(kind=Kind.OUT)
        elif (weight.folder, weight.shape) in routers:
            found[weight] = weight._replace(kind=Kind.ROUTER)
    return found


def _shared_side(weights: list[Weight]) -> int | None:
    """Every matrix of a block reads or writes the model's width. Fewer can agree by chance."""
    if len(weights) < _MATRICES_OF_A_BLOCK:
        return None
    shared = set.intersection(*(set(weight.shape[-2:]) for weight in weights))
    return shared.pop() if len(shared) == 1 else None


def _ancestors(weight: Weight) -> Iterator[tuple[str, ...]]:
    """The folders around a weight, the nearest first."""
    for depth in range(len(weight.folder), -1, -1):
        yield weight.folder[:depth]


# Flax's logical names, as T5X and MaxText use them.
_LOGICAL = {
    "tensor": re.compile(r"((q|kv|cache)_)?heads|joined_kv|mlp(_moe)?|vocab"),
    "experts": re.compile(r"exp(erts?)?"),
    "layers": re.compile(r"(\w+_)?layers?|stack"),
    "batch": re.compile(r"(cache_)?batch"),
}


class Dimensions(NamedTuple):
    """Indices into a shape. `tensor` has the choices for the model axis, the best first."""

    tensor: tuple[int, ...] = ()
    experts: int | None = None
    layers: int | None = None
    batch: int | None = None


def dimensions_of(weight: Weight, annotation: Entries | None, model: Model) -> Dimensions:
    """What the weight's annotation says and, where it says nothing, what its name and shape do."""
    if weight.kind is Kind.VECTOR:
        return Dimensions()
    stated = {}
    for dimension, name in enumerate((annotation or ())[: len(weight.shape)]):
        for part, names in _LOGICAL.items():
            if isinstance(name, str) and names.fullmatch(name):
                stated[part] = dimension
    if weight.kind is Kind.CACHE:
        guess = _of_cache(weight.shape)
    else:
        guess = _of_weight(weight, stated.get("layers", model.layer_axis(weight)), model)
    return Dimensions(
        (stated["tensor"],) if "tensor" in stated else guess.tensor,
        stated.get("experts", guess.experts),
        guess.layers,
        stated.get("batch", guess.batch),
    )


def _of_cache(shape: tuple[int, ...]) -> Dimensions:
    """A KV cache ends in (batch, time, heads, head) or (batch, heads, time, head)."""
    rank = len(shape)
    if rank < 4:
        return Dimensions(batch=0)
    return Dimensions((min(rank - 2, rank - 3, key=shape.__getitem__),), batch=rank - 4)


def _of_weight(weight: Weight, layers: int | None, model: Model) -> Dimensions:
    shape, kind = weight.shape, weight.kind
    own = [dimension for dimension in range(len(shape)) if dimension != layers]
    if len(own) < 2 or kind in (Kind.ROUTER, Kind.NARROW):
        return Dimensions(layers=layers)
    *outer, inputs, outputs = own
    if weight.transposed:  # A convolution has its smaller window dimensions last.
        outputs, inputs = sorted(sorted(own, key=lambda dimension: -shape[dimension])[:2])
    larger_first = tuple(sorted((outputs, inputs), key=lambda dimension: -shape[dimension]))

    if kind is Kind.VOCABULARY:
        return Dimensions(larger_first[:1], layers=layers)
    if kind is Kind.QKV:
        heads = None if weight.transposed else _heads_of_qkv(weight, own)
        return Dimensions((outputs if heads is None else heads,), layers=layers)
    if kind is Kind.OUT:
        has_heads = len(outer) == 1 and not weight.transposed and shape[inputs] < shape[outputs]
        return Dimensions((outer[-1] if has_heads else inputs,), layers=layers)
    if kind is Kind.UNKNOWN:
        experts = outer[-1] if outer and model.is_expert(weight) else None
        width = model.width(weight)
        width_last = sorted(larger_first, key=lambda dimension: shape[dimension] == width)
        return Dimensions(tuple(width_last), experts, layers)

    hidden = outputs if kind is Kind.UP else inputs
    if shape[hidden] == model.width(weight) and shape[inputs] != shape[outputs]:
        hidden = inputs if kind is Kind.UP else outputs
    # Gate and up may be one weight: (width, 2, hidden), or Gemma's (2, width, hidden).
    if outer and (shape[inputs] == 2 or weight.name == "gating_einsum"):
        outer.pop()
    return Dimensions((hidden,), outer[0] if len(outer) == 1 else None, layers)


def _heads_of_qkv(weight: Weight, own: list[int]) -> int | None:
    """Heads come last but for the head size, and on either side of the width. None if flat."""
    shape = weight.shape
    *outer, last = own
    width = max(outer, key=shape.__getitem__)
    others = [dimension for dimension in outer if dimension != width]
    if not others:
        return None
    is_fused = len(others) == 1 and shape[others[0]] == 3 and "qkv" in weight.name
    follows_width = others[-1] > width
    return others[-1] if not is_fused and (follows_width or shape[last] < shape[width]) else None
