"""Which GPUs each process of a job takes."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from jaxviz.cluster import allocation, environment
from jaxviz.cluster.expansion import Budget, Expander

# What a program passes as local_device_ids: ids, a function of its variables, or nothing.
Ids = Sequence[int] | Callable[[Mapping[str, str]], Sequence[int] | None] | None
_PER_TASK = re.compile(r"(?:[\d,]|\$\{\w+\}|\$\(\((?:[\w+*/%-]|\([\w+*/%-]+\))+\)\))+")


class Node(NamedTuple):
    """One node of a job. Its tasks are numbered from 0.

    Attributes:
        tasks: How many tasks it runs.
        owners: For each GPU, the tasks that take it.
        stranded: The tasks that ask for a GPU that they cannot see.
    """

    tasks: int
    owners: tuple[tuple[int, ...], ...]
    stranded: tuple[int, ...] = ()

    @property
    def used(self) -> int:
        """How many of its GPUs are taken."""
        return sum(map(bool, self.owners))


def ids_from(value: str) -> Ids:
    """The ids in a script's JAX_LOCAL_DEVICE_IDS, which may be worked out from the local rank."""

    def filled(local_rank: str) -> str:
        values = dict.fromkeys(("SLURM_LOCALID", environment.OPEN_MPI_RANK), local_rank)
        return Expander(values, False, Budget()).text(f'"{value}"')

    if "$" not in value:
        return environment.ids_in(value)
    if len(value) > 500 or not _PER_TASK.fullmatch(value) or "$" in filled("0"):
        raise allocation.OpenQuestion(f"{environment.IDS_VARIABLE} is known only when it runs.")
    return lambda environ: environment.ids_in(filled(environ["SLURM_LOCALID"]))


def nodes_of(spread: allocation.Spread, bind: str, ids: Ids) -> tuple[Node, ...]:
    @cache  # Thousands of nodes are of a few kinds.
    def node(share: allocation.Share) -> Node:
        owners: list[list[int]] = [[] for _ in range(share.gpus)]
        stranded = []
        for task, seen in enumerate(allocation.visible(share, bind)):
            environ = environment.task_variables(task, share.tasks, share.granted, seen)
            try:
                wanted = ids(environ) if callable(ids) else ids
            except ValueError:  # No GPU is left for this task.
                wanted = []
            wanted = [task] if wanted is None else wanted
            if not wanted or max(wanted) >= len(seen):
                stranded.append(task)
            for ordinal in wanted:
                if ordinal < len(seen):
                    owners[seen[ordinal]].append(task)
        return Node(share.tasks, tuple(map(tuple, owners)), tuple(stranded))

    return tuple(map(node, spread))
