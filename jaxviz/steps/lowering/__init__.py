"""From a step to StableHLO, for a mesh that need not be there."""
