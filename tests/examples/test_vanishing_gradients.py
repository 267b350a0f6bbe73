import numpy as np


def test_every_cell_learns_short_gaps_and_is_drawn(run_example):
    result = run_example("vanishing_gradients", "--units", 16, QUICK_STEPS=100)
    assert len(result.metrics["accuracy"]) == 7
    for cell, by_gap in result.metrics["accuracy"].items():
        assert by_gap["2"] > 0.8 and by_gap["6"] > 0.8, cell  # Chance is 1 in 8.
    reach = result.metrics["gradient_at_longest_gap"]
    assert reach["GRU, chrono"] > reach["GRU"] > 0
    for name in "vanishing_gradients.png", "gates.png", "recall.keras":
        assert (result.out / name).stat().st_size


def test_only_the_first_token_tells_the_answer():
    from vanishing_gradients import KEYS, make_task

    tokens, keys = make_task(np.random.default_rng(0), 100, 10)
    assert tokens.shape == (100, 11) and np.array_equal(tokens[:, 0], keys)
    assert keys.max() < KEYS <= tokens[:, 1:].min()
