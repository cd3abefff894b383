"""Keys, computed permutations, and control of random generators."""
