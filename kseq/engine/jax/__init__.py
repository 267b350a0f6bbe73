"""JAX's part of the engine."""
