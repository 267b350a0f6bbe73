"""Networks drawn at random, fed in chunks of random sizes. KSEQ_NETWORKS=500 draws that many."""

import os
import random

import keras
import pytest
from drawn_networks import drawn_network
from export_support import exported
from streamed_networks import assert_streams, assert_sums_up, frames_for, inputs_for

import kseq

FIRST = int(os.environ.get("KSEQ_FIRST_NETWORK", 0))


@pytest.mark.parametrize("seed", range(FIRST, FIRST + int(os.environ.get("KSEQ_NETWORKS", 6))))
def test_a_drawn_network_streams_what_it_gives_for_the_whole(seed, tmp_path):
    draw, is_summary = random.Random(seed), seed % 5 == 4
    model = drawn_network(draw, is_summary)
    runs = [stream := kseq.Stream(model)]
    if keras.backend.backend() == "tensorflow":
        runs.append(exported(model, tmp_path / f"m.{['tflite', 'onnx'][seed % 2]}", streaming=True)[1])
    x = inputs_for(model, frames_for(model, stream, 60 if is_summary else 30), seed=seed)
    for run in runs:
        assert (run.block, run.rate, run.delay) == (stream.block, stream.rate, stream.delay)
        sizes = [draw.randint(1, 3 * run.block), run.block, draw.randint(1, x.shape[1] // 3)]
        if is_summary:
            assert_sums_up(run, model, x, sizes, shortest=x.shape[1] - run.block)
        else:
            assert_streams(run, model, x, sizes)
