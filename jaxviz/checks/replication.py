"""Large leaves that are replicated while their peers are sharded."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from jaxviz.checks.report import Finding, Severity
from jaxviz.checks.specs import nearest_spec
from jaxviz.placement import patterns
from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.moments import Owners
from jaxviz.placement.records import Placement
from jaxviz.placement.roles import INPUT
from jaxviz.placement.specs import LeafInfo, format_spec, used_axes
from jaxviz.text import size

_LARGE, _HUGE = 2**20, 2**27
_TOLERATED = 0.05  # The share of a device's bytes that may be wasted without a warning.


class _Suspect(NamedTuple):
    """Replicated leaves that are alike, and their peers that are sharded."""

    paths: tuple[str, ...]
    info: LeafInfo
    mesh: DeviceMesh
    split: Counter[LeafInfo]
    has_sibling: bool


def findings(placement: Placement, owners: Owners) -> Iterator[Finding]:
    """The smallest wastes pass, for as long as they add up to little of a device's bytes."""
    suspects = list(_suspects(placement))
    copied = _bytes_with_moments(placement, owners) if suspects else {}

    def waste(suspect: _Suspect) -> float:
        ways = max(math.prod(peer.shard_counts) for peer in suspect.split)
        return sum(copied[path] for path in suspect.paths) * (1 - 1 / ways)

    wasted = 0.0
    for suspect in sorted(suspects, key=waste):
        total = placement.bytes_per_device[suspect.mesh.devices[0]]
        wasted += waste(suspect)
        if wasted >= _TOLERATED * total:
            yield _finding(suspect, "warning", waste(suspect), total)
        elif suspect.has_sibling:  # Cheap, but hardly meant: other layers shard the same weight.
            yield _finding(suspect, "note", waste(suspect), total)


def _bytes_with_moments(placement: Placement, owners: Owners) -> dict[str, int]:
    """Each leaf's bytes on a device, with those of its optimizer state if that is replicated."""
    nbytes = {leaf.path: 0 if leaf.tied_to else leaf.info.device_bytes for leaf in placement}
    for path, candidates in owners.items():
        moment = placement[path]
        parameters = [leaf.path for leaf in candidates if leaf.shape == moment.shape]
        if parameters and _is_suspect(moment.info):
            nbytes[parameters[0]] += nbytes[path]
    return nbytes


def _suspects(placement: Placement) -> Iterator[_Suspect]:
    """Peers are the matrices under the same top-level key, or failing those, all matrices.

    That keeps data parallelism, where only the batch or the optimizer state is sharded, quiet.
    """
    matrices = {x for x in placement.alike if x.holder and len(x.shape) > 1 and not x.optimizer}
    if not any(map(_is_suspect, matrices)) or not any(map(is_split, matrices)):
        return
    infos = {
        leaf.path: leaf.info
        for leaf, role in zip(placement, placement.roles, strict=True)
        if leaf.info in matrices and role != INPUT
    }
    templates = dict(zip(infos, patterns.templates(tuple(infos)), strict=True))
    split_siblings = {(templates[p], x.shape) for p, x in infos.items() if is_split(x)}
    everywhere = Counter(infos.values())
    branches: defaultdict[str, Counter[LeafInfo]] = defaultdict(Counter)
    for path, info in infos.items():
        branches[path.partition("/")[0]][info] += 1
    suspects = defaultdict(list)
    for path, info in infos.items():
        if _is_suspect(info):
            has_sibling = (templates[path], info.shape) in split_siblings
            suspects[info, path.partition("/")[0], has_sibling].append(path)

    for (info, branch, has_sibling), paths in suspects.items():
        peers = branches[branch] if branches[branch].total() > 1 else everywhere
        split = Counter({peer: number for peer, number in peers.items() if is_split(peer)})
        if not split or not info.holder:
            continue
        typical = statistics.median_low(peer.nbytes for peer in split.elements())
        mostly_split = 2 * split.total() >= peers.total() - 1
        if has_sibling or (mostly_split and info.nbytes >= min(typical, _HUGE)):
            yield _Suspect(tuple(paths), info, info.holder, split, has_sibling)


def is_split(info: LeafInfo) -> bool:
    return math.prod(info.shard_counts) > 1


def _is_suspect(info: LeafInfo) -> bool:
    is_copied = info.replicas > 1 and not is_split(info) and not info.unreduced
    return is_copied and info.device_bytes >= _LARGE


def _finding(suspect: _Suspect, severity: Severity, waste: float, total: int) -> Finding:
    paths, info, mesh, split, _ = suspect
    used = {axis for peer in split for axis in used_axes(peer.entries)}
    axes = sorted(info.replica_axes, key=lambda axis: (axis not in used, -mesh.sizes[axis]))
    spec = next(
        filter(None, (nearest_spec(info.shape, (axis,), mesh.sizes) for axis in axes)), None
    )
    message = (
        f"{info.type_text} ({size(info.nbytes)}) is replicated on {mesh.roster}, while its "
        f"peers are sharded. That wastes {size(waste)} of each device's {size(total)}. "
        "Inside jit, a constraint that does not divide replicates in silence."
    )
    fix = f"no mesh axis divides it; pad a dimension to a multiple of {mesh.sizes[axes[0]]}."
    if spec:
        fix = f"shard it as {format_spec(spec)}, which divides."
    fix += " If it is meant, use report.ignoring('large-replicated', glob)."
    return Finding("large-replicated", severity, paths, message, fix)
