"""Picks the cheapest file of a search that is about as good as any, and repairs where none is good."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from kseq.export.errors import ToolFailure
from kseq.export.quantize.search import Candidate, Search
from kseq.export.verify.verifier import Verdict, Verifier

_AFFORDABLE = 0.03  # The error that a cheaper file may add to the best one's
_GOOD = 0.7  # Of the tolerance: past this, a better file is worth other types of inputs and outputs.
_SENSITIVE = 0.1  # Of a model whose best file drifts further, no cheaper file is taken to be as good.


class TriedFile(NamedTuple):
    recipe: Any
    candidate: Candidate
    verdict: Verdict
    is_coarse: bool


def choose(search: Search, verifier: Verifier, thrifty: bool) -> TriedFile:
    """The file to write or, if none passes, the nearest. If `thrifty`, the first that passes will do."""
    tolerance, failures = verifier.tolerance, []
    trials: list[TriedFile] = []
    enough = tolerance if thrifty else min(tolerance, _AFFORDABLE)
    for recipe in (*search.asked, *search.repairs):
        if recipe in search.repairs and _least([t for t in trials if not t.is_coarse]) <= _GOOD * tolerance:
            break
        candidate = search.candidate(recipe)
        if not candidate or any(candidate.content == trial.candidate.content for trial in trials):
            continue
        try:
            verdict = verifier(candidate.content)
            # A long run takes time, and cannot save a file that is already poor.
            if verdict.error <= (
                tolerance if recipe == search.asked[-1] or recipe in search.repairs else enough
            ):
                verdict = verifier.on_a_stream(candidate, verdict)
        except ToolFailure as failure:
            failures.append(failure)
            continue
        trials.append(TriedFile(recipe, candidate, verdict, not thrifty and verifier.is_coarse(candidate)))
        if (
            verdict.error <= enough
            and not trials[-1].is_coarse
            and (thrifty or _drift(verdict) <= _AFFORDABLE)
        ):
            return trials[-1]
    if not trials:
        raise failures[0]
    fine = [trial for trial in trials if not trial.is_coarse]
    return _cheapest(fine if fine and _least(fine) <= tolerance else trials, verifier)


def _cheapest(trials: list[TriedFile], verifier: Verifier) -> TriedFile:
    def finished(trial: TriedFile) -> TriedFile:
        return trial._replace(verdict=verifier.on_a_stream(trial.candidate, trial.verdict))

    if _least(trials) > verifier.tolerance:
        trials = list(map(finished, trials))
    best = min(trials, key=lambda trial: (not trial.verdict.is_final, trial.verdict.error))
    limit = min(math.hypot(best.verdict.error, _AFFORDABLE), verifier.tolerance)
    drift = math.hypot(min(_drift(best.verdict), _SENSITIVE), _AFFORDABLE)
    for trial in (finished(trial) for trial in trials if trial.verdict.error <= limit):
        if trial.verdict.error <= limit and _drift(trial.verdict) <= drift:
            return trial
    return best


def _least(trials: Sequence[TriedFile]) -> float:
    return min((trial.verdict.error for trial in trials if trial.verdict.is_final), default=math.inf)


def _drift(verdict: Verdict) -> float:
    return math.sqrt(sum(error**2 for error in verdict.drift.values()) / len(verdict.drift))
