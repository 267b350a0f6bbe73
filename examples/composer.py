"""Music as a sequence of tokens, so that a model picks each note knowing the notes below it.

A piece is START, then for each step its keys from the bass up and NEXT_STEP. AGAIN follows a key that is
struck anew while it is down. Near the end of a piece the model reads a countdown in place of NEXT_STEP,
and so learns to close with a cadence.
"""

from collections import Counter, defaultdict
from collections.abc import Callable

import numpy as np
from piano_roll import KEYS, LOWEST_PITCH, REPEATED, SOUNDING

START, NEXT_STEP, AGAIN, FIRST_KEY = range(4)
CHOICES = FIRST_KEY + KEYS
COUNTDOWN_STEPS = 16
READABLE = CHOICES + COUNTDOWN_STEPS
# For programs that run the exported file, such as the browser page.
TOKEN_IDS = {
    "start": START,
    "next_step": NEXT_STEP,
    "again": AGAIN,
    "first_key": FIRST_KEY,
    "first_countdown": CHOICES,
    "countdown_steps": COUNTDOWN_STEPS,
    "lowest_pitch": LOWEST_PITCH,
}


def to_tokens(roll: np.ndarray) -> np.ndarray:
    steps, keys = np.nonzero(roll)
    tokens = np.insert(keys + FIRST_KEY, np.searchsorted(steps, np.arange(len(roll)), "right"), NEXT_STEP)
    repeated = np.flatnonzero(tokens != NEXT_STEP)[roll[steps, keys] == REPEATED]
    return np.insert(tokens, repeated + 1, AGAIN).astype(np.int32)


def step_mark(steps_left: np.ndarray | int) -> np.ndarray:
    """What the model reads when a step ends."""
    return np.where(steps_left < COUNTDOWN_STEPS, CHOICES + steps_left, NEXT_STEP)


def read_tokens(roll: np.ndarray, steps_after: int) -> np.ndarray:
    """What the model reads for `roll`, when the piece goes on for `steps_after` more steps."""
    tokens = to_tokens(roll)
    tokens[tokens == NEXT_STEP] = step_mark(np.arange(len(roll))[::-1] + steps_after)
    return np.insert(tokens, 0, START)


def compose(
    run: Callable[[np.ndarray], np.ndarray], opening: np.ndarray, steps: int, temperature: float, seed: int
) -> np.ndarray:
    """The `steps` that follow `opening`. `run` carries its state, and gives the next token's logits."""
    random = np.random.default_rng(seed)
    roll = np.zeros((steps, KEYS), np.uint8)
    unread = read_tokens(opening, steps)
    for step, row in enumerate(roll):
        token, key = NEXT_STEP, -1
        while True:
            logits = run(np.array(unread, np.int32).reshape(1, -1))[0, -1]
            allowed = np.arange(CHOICES) > FIRST_KEY + key
            allowed[NEXT_STEP], allowed[AGAIN] = True, token >= FIRST_KEY
            # The largest logit after Gumbel noise is a draw from their softmax.
            token = np.where(allowed, logits + temperature * random.gumbel(size=CHOICES), -np.inf).argmax()
            if token == NEXT_STEP:
                break
            key = max(key, token - FIRST_KEY)
            row[key] = REPEATED if token == AGAIN else SOUNDING
            unread = token
        unread = step_mark(steps - step - 1)
    return roll


def ngram_loss(training: list[np.ndarray], test: list[np.ndarray], order: int = 6) -> float:
    """Nats a step for counts of the same tokens, with Witten-Bell smoothing. The order spans a chord."""

    def contexts(pieces: list[np.ndarray]):
        for roll in pieces:
            tokens = (START,) * order + tuple(to_tokens(roll).tolist())
            for at in range(order, len(tokens)):
                yield tokens[at], [tokens[at - length : at] for length in range(order)]

    followers = defaultdict(Counter)
    for token, shortest_first in contexts(training):
        for context in shortest_first:
            followers[context][token] += 1
    loss = 0.0
    for token, shortest_first in contexts(test):
        probability = 1 / CHOICES
        for counts in filter(None, map(followers.get, shortest_first)):
            probability = (counts[token] + len(counts) * probability) / (counts.total() + len(counts))
        loss -= np.log(probability)
    return loss / sum(map(len, test))
