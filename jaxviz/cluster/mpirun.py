"""Open MPI's mpirun inside a Slurm job: its options, and where it puts its processes."""

import re

from jaxviz.cluster import options
from jaxviz.cluster.allocation import OpenQuestion, Refusal, Spread, even_split
from jaxviz.cluster.options import Request

_SLOTS = "It has one slot for each task that the directives ask for."
_TOTAL = ("np", "n", "c")
_PER_NODE = ("N", "npernode")
# How many values follow each option that changes no count.
_PASSED_OVER = {
    **dict.fromkeys(("mca", "gmca", "prtemca", "pmixmca"), 2),
    **dict.fromkeys(("bind-to", "rank-by", "wdir", "wd", "prefix", "output-filename"), 1),
    **dict.fromkeys(("allow-run-as-root", "tag-output", "report-bindings", "display-map"), 0),
    **dict.fromkeys(("timestamp-output", "merge-stderr-to-stdout", "v", "verbose", "q"), 0),
}


def read(words: list[str], request: Request, environment: dict[str, str]) -> list[str]:
    """Fill in `request`, add to `environment` what -x sets, and return the command."""
    rest = words[::-1]
    while rest and rest[-1].startswith("-"):
        name, equals, value = rest.pop().lstrip("-").partition("=")
        if name in _PASSED_OVER:
            del rest[max(0, len(rest) - _PASSED_OVER[name] + len(equals)) :]
        elif name == "oversubscribe":
            request.overcommit = True
        elif name == "pernode":
            request.counts["ntasks-per-node"] = 1
        elif name in (*_TOTAL, *_PER_NODE, "map-by", "x"):
            if rest and not equals:
                value = rest.pop()
            _apply(request, environment, name, value)
        else:
            request.unknown.append(f"mpirun's option {name[:40]!r} is not modelled.")
            break
    if ":" in rest:
        request.unknown.append("Several programs under one mpirun are not modelled.")
    return rest[::-1]


def _apply(request: Request, environment: dict[str, str], name: str, value: str) -> None:
    if name == "x":
        variable, equals, setting = value.partition("=")
        if equals:
            environment[variable] = setting
    elif name in _TOTAL and value == "${SLURM_NTASKS}":
        pass  # That is every slot, as with no number.
    elif "$" in value:
        request.unknown.append(f"mpirun's -{name} is {value[:40]!r}, known only when it runs.")
    elif name != "map-by":
        option = "ntasks" if name in _TOTAL else "ntasks-per-node"
        request.counts[option] = options.number(option, value)
    else:
        policy = value.lower()
        request.overcommit |= ":oversubscribe" in policy
        if match := re.match(r"ppr:(\d+):node", policy):
            request.counts["ntasks-per-node"] = options.number("ntasks-per-node", match[1])
        elif policy.startswith("node"):
            request.round_robin = True
        elif policy.startswith(("ppr", "seq", "rankfile")) or ":span" in policy:
            request.unknown.append(f"mpirun's --map-by {value[:40]} is not modelled.")


def placed(spread: Spread, job: Request, step: Request) -> Spread:
    """Each of the job's tasks is a slot, and mpirun fills one node's slots before the next's."""
    if job.counts.keys() & {"gpus-per-task", "ntasks-per-gpu"} and len(spread) > 1:
        raise OpenQuestion("GPUs that are bound to tasks are bound to mpirun's daemons instead.")
    slots = [share.tasks for share in spread]
    crowd, total = step.counts.get("ntasks-per-node"), step.counts.get("ntasks")
    if job.exclusive and not job.counts.keys() & {"ntasks", "ntasks-per-node"}:
        if not crowd:
            raise OpenQuestion("With no task count, mpirun has a slot for each CPU of a node.")
        slots = [crowd] * len(spread)
    room = [crowd] * len(spread) if crowd else slots
    total = total or sum(room)
    if total > sum(room) and (crowd or not step.overcommit):
        raise Refusal(f"mpirun is asked for {total:,} processes in {sum(room):,} slots. {_SLOTS}")
    if crowd and crowd > min(slots) and not step.overcommit:
        raise Refusal(f"mpirun is asked for {crowd} processes a node, not {min(slots)}. {_SLOTS}")
    if step.round_robin or total > sum(room):
        counts = even_split(total, len(spread))
    else:
        counts = []
        for most in room:
            counts.append(min(most, total))
            total -= counts[-1]
    shares = [share._replace(tasks=n) for share, n in zip(spread, counts, strict=True)]
    # The first node's processes are the script's own children, and see all that the job holds.
    return (shares[0]._replace(granted=shares[0].gpus), *shares[1:])
