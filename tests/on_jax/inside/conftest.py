import jax
import pytest


@pytest.fixture(autouse=True)
def optimized():
    """These tests are about JAX itself, so they compile as a user's program does."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
