"""Times one streaming call of two published networks beside their makers' files, at batch 1 on one thread.

    python benchmarks/streaming.py [dtln] [silero] [ageing] [--files FOLDER]

Every call takes the next block of real speech and carries its state. A ratio is the time of the makers'
fastest way over the row's. With `--files`, the files are kept and used again. Times are in microseconds.
"""

import argparse
import functools
import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from timing import interleaved, print_row

import kseq
from kseq import export

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("examples", "tests")]

import audio
import common
import denoise
import silero
from denoise import FRAME, HOP, RATE
from silero import CHUNK, CONTEXT

DTLN_SHA256 = {
    "model_1.onnx": "22b91cae3855e5a0620e66a917ca6c82c58db0e842c770f58d86751c5e8d4ae3",
    "model_2.onnx": "e20c92f9233fccf29cddf86970d0d0161a03aebccc26d6f4d5639c4d5ec2e639",
}
SILERO_FILES = "silero_vad.onnx", "silero_vad_16k_op15.onnx", "silero_vad_16k_sequence.onnx"
MODES = {"onnx": (None, "dynamic"), "tflite": (None, "dynamic", "int8", "int16x8")}
OLD = 100_000  # Steps.


def open_onnx(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def makers_dtln():
    """Their script goes through magnitude and phase. Masking the spectrum itself is the same, and faster."""
    first, second = (
        open_onnx(common.fetch(f"dtln/{name}", denoise.DTLN_URL + name, sha256))
        for name, sha256 in DTLN_SHA256.items()
    )
    (magnitude, state_1), (masked, state_2) = (
        [port.name for port in s.get_inputs()] for s in (first, second)
    )
    names_1, names_2 = ([port.name for port in s.get_outputs()] for s in (first, second))
    feed_1, feed_2 = ({name: np.zeros((1, 2, 128, 2), "float32")} for name in (state_1, state_2))
    heard, added = np.zeros((2, 1, 1, FRAME), "float32")

    def step(block):
        heard[..., :-HOP] = heard[..., HOP:]
        heard[..., -HOP:] = block
        spectrum = np.fft.rfft(heard)
        feed_1[magnitude] = np.abs(spectrum)
        mask, feed_1[state_1] = first.run(names_1, feed_1)
        feed_2[masked] = np.fft.irfft(spectrum * mask)
        frame, feed_2[state_2] = second.run(names_2, feed_2)
        frame[..., :-HOP] += added[..., HOP:]
        added[:] = frame
        return frame[0, :, :HOP]

    return step


def makers_silero(name):
    """In NumPy: their wrapper adds checks and PyTorch's tensors, which only cost time."""
    session, heard = open_onnx(silero.FOLDER / name), np.zeros((1, CONTEXT + CHUNK), "float32")
    if "sequence" in name:
        states, feed = ("h", "c"), dict.fromkeys("hc", np.zeros((1, 1, 128), "float32"))
    else:
        states, feed = ("state",), {"state": np.zeros((2, 1, 128), "float32"), "sr": np.array(RATE)}
    feed["input"], names = heard, [port.name for port in session.get_outputs()]

    def step(block):
        heard[:, :CONTEXT] = heard[:, -CONTEXT:]
        heard[:, CONTEXT:] = block
        probability, *carried = session.run(names, feed)
        feed.update(zip(states, carried, strict=True))
        return probability.reshape(1, 1)

    return step


def raw_onnx(path, size):
    """What a user of ONNX Runtime does for each call: run, and hand every state back."""
    session, run = open_onnx(path), export.load(path)
    feed = {f"state_in_{port.name}": np.zeros(port.sized(1), port.dtype) for port in run.states}
    states, sound = list(feed), run.inputs[0].name
    names = [run.outputs[0].name, *(f"state_out_{port.name}" for port in run.states)]

    def step(block):
        feed[sound] = block
        result, *carried = session.run(names, feed)
        feed.update(zip(states, carried, strict=True))
        return result

    return step


def raw_tflite(path, size):
    """The same in LiteRT. An integer file's sound is converted, both ways, within the call."""
    interpreter, run = Interpreter(str(path), num_threads=1), export.load(path)
    details = interpreter.get_input_details() + interpreter.get_output_details()
    index = {entry["name"]: entry["index"] for entry in details}
    (sound,), (result,) = run.inputs, run.outputs
    interpreter.resize_tensor_input(index[sound.name], (1, size))
    interpreter.allocate_tensors()
    states = [(index[f"state_in_{port.name}"], index[f"state_out_{port.name}"]) for port in run.states]
    for port, (before, _) in zip(run.states, states, strict=True):
        interpreter.set_tensor(before, np.full(port.sized(1), port.zero_point, port.dtype))
    limits = np.iinfo(sound.dtype) if sound.scale else None

    def step(block):
        if limits:
            block = np.rint(block / sound.scale + sound.zero_point).clip(limits.min, limits.max)
        interpreter.set_tensor(index[sound.name], block.astype(sound.dtype, copy=False))
        interpreter.invoke()
        # All are read before any is set, since an input's memory may be an output's too.
        output = interpreter.get_tensor(index[result.name])
        for before, value in [(before, interpreter.get_tensor(after)) for before, after in states]:
            interpreter.set_tensor(before, value)
        return (output.astype("float32") - result.zero_point) * result.scale if result.scale else output

    return step


RAW = {"onnx": raw_onnx, "tflite": raw_tflite}


def blocks_of(sound, size):
    return sound[: len(sound) // size * size].reshape(-1, 1, size)


def streamed(step, blocks):
    return np.concatenate([step(block) for block in blocks], axis=1)[0]


def fed(step, blocks):
    """A call that gives `step` the next block, without end."""
    following = itertools.cycle(blocks).__next__
    return lambda: step(following())


def times(steps, blocks):
    calls = {name: fed(step, blocks) for name, step in steps.items()}
    for call in calls.values():
        for _ in range(10):  # Past the delay, so that a call does all its work.
            call()
    return {name: 1e6 * value for name, value in interleaved(calls, rounds=9).items()}


class Benchmark:
    def __init__(self, folder: Path) -> None:
        self.folder, corpus = folder, audio.spoken_digits()
        self.sound = denoise.in_noise(audio.with_pauses(corpus.test, 20, RATE))
        # Other recordings and other noise than those that the files are scored on.
        self.calibration = [
            denoise.in_noise(audio.with_pauses(corpus.train, 4, RATE, seed), decibels, seed)
            for seed, decibels in enumerate(range(-5, 35, 5), 1)
        ]

    def file(self, model, ending, quantize=None, length=None) -> Path:
        path = self.folder / f"{model.name}_{quantize or 'float'}_{length or 'free'}.{ending}"
        if not path.exists():
            calibration = np.stack(self.calibration) if quantize else None
            getattr(export, f"to_{ending}")(
                model, path, streaming=True, quantize=quantize, calibration=calibration, length=length
            )
        return path

    def dtln(self):
        model, blocks = denoise.pretrained(), blocks_of(self.sound, HOP)
        # Their buffer starts as silence, which the model must be given.
        wanted = model(np.pad(self.sound[None], [(0, 0), (FRAME - HOP, 0)]))[0, : blocks.size]
        np.testing.assert_allclose(streamed(makers_dtln(), blocks), wanted, atol=1e-4)
        self.table(model, blocks, {"Two ONNX files and NumPy": makers_dtln()}, MODES)

    def silero(self):
        model, blocks = silero.trained(), blocks_of(self.sound, CHUNK)
        peers = {name: makers_silero(name) for name in SILERO_FILES}
        for step in peers.values():
            np.testing.assert_allclose(streamed(step, blocks), model(self.sound[None])[0], atol=1e-4)
        self.table(model, blocks, peers, dict.fromkeys(MODES, (None,)))

    def table(self, model, blocks, peers, modes):
        size = blocks.shape[-1]
        heading = ["Length", "Makers", "Raw", "Ratio", "Through load", "Ratio", "SNR against float, dB"]
        print_row([f"{model.name}, {size} samples", *heading], True)
        for name, value in times(peers, blocks).items():
            print_row([name, size, round(value), *[""] * 5])
        for ending in modes:
            for quantize, length in itertools.product(modes[ending], (None, size)):
                row = [f"{ending}, {quantize or 'float'}", length or "free"]
                print_row(row + self.file_cells(model, blocks, peers, ending, quantize, length))
        theirs, ours = compared(peers, {"Stream": kseq.Stream(model)}, blocks)
        print_row(["kseq.Stream", "free", theirs, *ours, "", "", ""])

    def file_cells(self, model, blocks, peers, ending, quantize, length):
        try:
            path = self.file(model, ending, quantize, length)
        except export.ExportError as error:
            print(f"{model.name}, {ending}, {quantize}, length={length}: {error}", file=sys.stderr)
            return ["", "refused", "", "", "", ""]
        steps = {"raw": RAW[ending](path, blocks.shape[-1]), "load": export.load(path)}
        raw, result = (streamed(step, blocks) for step in steps.values())
        np.testing.assert_allclose(raw[steps["load"].delay :], result, atol=0.02 if quantize else 1e-4)
        theirs, ours = compared(peers, steps, blocks)
        if not quantize:
            return [theirs, *ours, ""]
        return [theirs, *ours, denoise.snr(streamed(export.load(self.file(model, ending)), blocks), result)]

    def ageing(self):
        """A new stream takes turns with an old one, so that a change in the machine's speed hits both."""
        print_row(["DTLN, 128 samples", "Early", f"After {OLD:,} steps", "Ratio"], True)
        model, blocks = denoise.pretrained(), blocks_of(self.sound, HOP)
        openers = {ending: functools.partial(export.load, self.file(model, ending)) for ending in MODES}
        for name, opened in (openers | {"kseq.Stream": functools.partial(kseq.Stream, model)}).items():
            old = opened()
            for block in itertools.islice(itertools.cycle(blocks), OLD):
                old(block)
            early, late = times({"early": opened(), "late": old}, blocks).values()
            print_row([name, round(early), round(late), late / early])


def compared(peers, steps, blocks):
    """The fastest peer's time; then each step's time and ratio."""
    measured = times(peers | steps, blocks)
    best = min(measured[name] for name in peers)
    return round(best), [cell for name in steps for cell in (round(measured[name]), best / measured[name])]


def main():
    tables = "dtln", "silero", "ageing"
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tables", nargs="*", default=tables)
    parser.add_argument("--files", type=Path)
    given = parser.parse_args()
    if not set(given.tables) <= set(tables):
        parser.error(f"choose among {', '.join(tables)}")
    with tempfile.TemporaryDirectory() as temporary:
        folder = given.files or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        benchmark = Benchmark(folder)
        for table in given.tables:
            getattr(benchmark, table)()
            print()


if __name__ == "__main__":
    common.run(main)
