"""Plans: a mesh and rules that give every leaf a spec."""
