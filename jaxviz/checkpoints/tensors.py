"""Leaves for the tensors that safetensors headers list, on disk or on the hub."""

from collections.abc import Iterable, Sequence
from functools import cache

from jaxviz.placement.info import LeafInfo
from jaxviz.placement.records import Leaf, Placement
from jaxviz.placement.roles import names_optimizer

# JAX's name and the bits of an element. The libraries give only the code without reading values.
_DTYPES = {
    "BOOL": ("bool", 8),
    **{f"I{bits}": (f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": (f"float{bits}", bits) for bits in (16, 32, 64)},
    "BF16": ("bfloat16", 16),
    "C64": ("complex64", 64),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    "F6_E2M3": ("float6_e2m3fn", 6),
    "F6_E3M2": ("float6_e3m2fn", 6),
    "F4": ("float4_e2m1fn", 4),
}

Tensor = tuple[str, str, str, Sequence[int]]  # Its file, name, dtype and shape.


def placement_of(tensors: Iterable[Tensor]) -> Placement:
    """Names keep their dots, so that a plan also fits the dict that safetensors loads."""

    @cache
    def info(dtype: str, shape: tuple[int, ...], optimizer: bool) -> LeafInfo:
        return LeafInfo(shape, *_DTYPES[dtype], "unplaced", abstract=True, optimizer=optimizer)

    files: dict[str, str] = {}
    found = []
    for file, name, dtype, shape in tensors:
        if files.setdefault(name, file) != file:
            raise ValueError(
                f"{name!r} is in both {files[name]} and {file}, so they are not shards of one "
                "checkpoint. Choose one file."
            )
        if dtype not in _DTYPES:
            raise ValueError(
                f"{name!r} in {file} has the unknown dtype {dtype!r}. Upgrade jaxviz-explorer."
            )
        found.append(Leaf(name, info(dtype, tuple(shape), names_optimizer(name))))
    return Placement(tuple(found), {name: name for name in files})
