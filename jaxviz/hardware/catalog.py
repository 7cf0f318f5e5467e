"""The figures of known hardware, and the source of each."""

import re
from dataclasses import dataclass, replace
from typing import Any

from jaxviz.hardware.torus import CUBES, SHEET, Torus

JAX_GPU_FRACTION = 0.75  # Unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise.
_XLA = "XLA's target file for this GPU"
_TPU_INFO = "JAX's pallas/mosaic/tpu_info.py"
_GPU_CHAPTER, _TPU_CHAPTER = (f"How to Scale Your Model, chapter {n}" for n in (12, 2))
_FITTED = "fitted to published training runs"


@dataclass(frozen=True)
class Entry:
    """`figures` are the arguments of a `Hardware`, and `device_kind` is a regex for JAX's name."""

    figures: dict[str, Any]
    sources: dict[str, str]
    device_kind: str
    cores: int = 1  # For each chip, as the name of a slice counts them.


def _entry(device_kind: str, sources: dict[str, str], cores: int = 1, **figures: Any) -> Entry:
    return Entry(figures, sources, device_kind, cores)


def _teraflops(**rates: float) -> dict[str, float]:
    return {dtype: rate * 1e12 for dtype, rate in rates.items()}


_GPU = {
    **dict.fromkeys(("memory", "memory_bandwidth"), _XLA),
    **dict.fromkeys(("host", "link", "network"), _GPU_CHAPTER),
    "flops": f"{_GPU_CHAPTER}; float32 and float64 from {_XLA}",
    "efficiency": _FITTED,
}
_TPU = {
    **dict.fromkeys(("memory", "memory_bandwidth", "flops"), _TPU_INFO),
    **dict.fromkeys(("host", "link", "network"), _TPU_CHAPTER),
    "efficiency": _FITTED,
}
_AZURE = "Azure's ND A100 v4 documentation, a 200 Gb/s adapter for each GPU"
_AS_H100 = {"efficiency": "assumed to be the H100's"}

# At JAX's default precision, a GPU multiplies float32 as TensorFloat-32, and a TPU as bfloat16.
_HOPPER: dict[str, Any] = {
    "memory_fraction": JAX_GPU_FRACTION,
    "cache_bytes": 52_428_800,
    "flops": _teraflops(bfloat16=989.5, float32=494.7, float64=66.9, float8=1979, int8=1979),
    "efficiency": 0.6,
    "link_bandwidth": 450e9,
    "network_bandwidth": 50e9,
}

# PCIe cards of the same name have other links, so their `device_kind` matches nothing here.
CATALOG = {
    "a100": _entry(
        "A100-SXM",
        _GPU | {"network": _AZURE},
        name="A100",
        memory_bytes=85_100_068_864,
        memory_bandwidth=2039e9,
        memory_fraction=JAX_GPU_FRACTION,
        cache_bytes=41_943_040,
        flops=_teraflops(bfloat16=312, float32=156, float64=19.5, int8=624),
        efficiency=0.69,
        link_bandwidth=300e9,
        network_bandwidth=25e9,
    ),
    "h100": _entry(
        "H100.*HBM3",
        _GPU,
        name="H100",
        memory_bytes=84_978_434_048,
        memory_bandwidth=3352e9,
        **_HOPPER,
    ),
    "h200": _entry(
        r"\bH200(?! NVL)",
        _GPU | _AS_H100,
        name="H200",
        memory_bytes=151_397_597_184,
        memory_bandwidth=4800e9,
        **_HOPPER,
    ),
    "b200": _entry(
        r"\bB200",
        _GPU | _AS_H100 | {"network": "assumed to be the H100's, a 400 Gb/s adapter for each GPU"},
        name="B200",
        memory_bytes=191_502_876_672,
        memory_bandwidth=7672e9,
        memory_fraction=JAX_GPU_FRACTION,
        cache_bytes=132_644_864,
        flops=_teraflops(
            bfloat16=2250, float32=1113, float64=37.2, float8=4500, int8=4500, float4=9000
        ),
        efficiency=_HOPPER["efficiency"],
        link_bandwidth=900e9,
        network_bandwidth=50e9,
    ),
    "tpu-v4": _entry(
        "TPU v4$",
        _TPU,
        cores=2,
        name="TPU v4",
        memory_bytes=34.4e9,
        memory_bandwidth=1230e9,
        flops=_teraflops(bfloat16=275, float32=275),
        efficiency=0.73,
        devices_per_host=4,
        link_bandwidth=45e9,
        network_bandwidth=6.25e9,
        torus=Torus(3, 4096, CUBES.wrap_side, CUBES.wrap_slice),
    ),
    "tpu-v5e": _entry(
        "TPU v5( lite|e)$",
        _TPU,
        name="TPU v5e",
        memory_bytes=17.2e9,
        memory_bandwidth=820e9,
        flops=_teraflops(bfloat16=197, float32=197, int8=394, int4=788),
        efficiency=0.91,
        link_bandwidth=45e9,
        network_bandwidth=3.125e9,
        torus=SHEET,
    ),
    "tpu-v5p": _entry(
        "TPU v5p?$",
        _TPU | {"memory_bandwidth": _TPU_CHAPTER},
        cores=2,
        name="TPU v5p",
        memory_bytes=103e9,
        memory_bandwidth=2800e9,
        flops=_teraflops(bfloat16=459, float32=459, int8=918, int4=1840),
        efficiency=0.87,
        devices_per_host=4,
        link_bandwidth=90e9,
        network_bandwidth=6.25e9,
        torus=CUBES,
    ),
    "tpu-v6e": _entry(
        "TPU v6( lite|e)$",
        _TPU | {"network": "Google Cloud's TPU v6e documentation, 4 × 200 Gb/s for each host"},
        name="TPU v6e",
        memory_bytes=34.4e9,
        memory_bandwidth=1640e9,
        flops=_teraflops(bfloat16=920, float32=920, float8=920, int8=1840, int4=3680),
        efficiency=0.65,
        link_bandwidth=90e9,
        network_bandwidth=12.5e9,
        torus=SHEET,
    ),
}
_OTHER_NAMES = {"v5litepod": "v5e", "v5lite": "v5e", "v6lite": "v6e", "trillium": "v6e"}
_SLICE = re.compile(r"(.*?[a-z\d])[\W_]+(\d{1,9})")


def find(name: str) -> Entry | None:
    """A device's entry, or for a name such as "v5p-128" that of a slice."""
    if known := _device(name):
        return known
    parts = _SLICE.fullmatch(name.strip().lower())
    if not parts or not (known := _device(parts[1])) or "torus" not in known.figures:
        return None
    torus, number = known.figures["torus"], int(parts[2])
    chips, rest = divmod(number, known.cores)
    is_whole = chips.bit_count() == 1 or (torus.rank == 3 and chips % torus.wrap_slice == 0)
    if rest or not is_whole or not 1 <= chips <= torus.pod:
        counted = "chips" if known.cores == 1 else f"cores, {known.cores} to a chip"
        raise ValueError(
            f"There is no slice {name!r}. The number counts {counted}. A slice has up to "
            f"{torus.pod:,} chips, a power of two or whole 4×4×4 cubes. For several slices, name "
            "one of them and give the mesh all their chips."
        )
    return replace(known, figures=known.figures | {"slice_shape": torus.shape_of(chips)})


def _device(name: str) -> Entry | None:
    key = re.sub(r"[\W_]|nvidia|tpu", "", name.lower())
    key = _OTHER_NAMES.get(key, key)
    return CATALOG.get(key) or CATALOG.get(f"tpu-{key}")
