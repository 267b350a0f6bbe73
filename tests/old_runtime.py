"""Runs TFLite files on LiteRT 1.4, and on the installed release."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

OLD = Path(os.environ.get("KSEQ_LITERT_1_4", Path(sys.prefix, "litert-1.4")))
needs_old = pytest.mark.skipif(
    not OLD.is_dir(), reason=f"LiteRT 1.4 is not in {OLD}. `make test` puts it there, with Python 3.11."
)

# Runs each file on its inputs. The outputs are None where the runtime refuses.
RUN = """
import pickle, sys
import ai_edge_litert
from ai_edge_litert.interpreter import Interpreter

def run(content, inputs):
    try:
        interpreter = Interpreter(model_content=content)
        for port, x in zip(interpreter.get_input_details(), inputs):
            interpreter.resize_tensor_input(port["index"], x.shape)
        interpreter.allocate_tensors()
        for port, x in zip(interpreter.get_input_details(), inputs):
            interpreter.set_tensor(port["index"], x)
        interpreter.invoke()
    except (RuntimeError, ValueError):
        return None
    return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]

with open(sys.argv[1], "rb") as file:
    results = {name: run(*job) for name, job in pickle.load(file).items()}
with open(sys.argv[1], "wb") as file:
    pickle.dump((ai_edge_litert.__version__, results), file)
"""


def on_both_releases(jobs, folder):
    results = []
    for python in OLD / "bin" / "python", sys.executable:
        (path := folder / "jobs.pickle").write_bytes(pickle.dumps(jobs))
        subprocess.run([python, "-c", RUN, path], check=True)
        release, outputs = pickle.loads(path.read_bytes())
        assert release.startswith("1.4.") == (python != sys.executable)
        results.append(outputs)
    return results
