"""How much input is accepted. docs/files.md states the same numbers."""

LEAVES = 500_000
DEPTH = 200
DEVICES = 262_144
MESH_AXES = 32
RULES = 50_000
TYPED_CHARACTERS = 2_000
FILE_BYTES = 128 * 2**20
DUMP_BYTES = 512 * 2**20
SIMULATED_DEVICES = 1_024
PROBED_DEVICES = 64
SWEPT_SHAPES = 10_000


def require(amount: int, limit: int, what: str, fix: str) -> None:
    """Raise if `amount` of `what` is past `limit`, and say how to fix that."""
    if amount > limit:
        raise ValueError(f"{amount:,} {what} is past the limit of {limit:,}. {fix}")


def require_positive(number: object, name: str) -> None:
    if not isinstance(number, int) or number < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {number!r}.")
