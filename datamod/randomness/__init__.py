"""Derived seeds ("keys"), lazily computed permutations, and control of random generators."""
