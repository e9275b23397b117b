"""valgrind's processor has AVX2 and no VNNI, so ONNX Runtime takes the kernels whose 16-bit sums can saturate."""

import platform
import shutil
import subprocess
import sys

import numpy as np
import pytest

from histovote_train.export.conversion import convert, trace
from histovote_train.export.int8 import Quantiser, integer_steps
from tests.training.export.networks import HELD_OUT, TILES, network

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("valgrind"), reason="needs valgrind on x86-64"
)

SCRIPT = """
import numpy, onnxruntime
for name in ("ours", "unguarded"):
    session = onnxruntime.InferenceSession(f"{name}.onnx", providers=["CPUExecutionProvider"])
    numpy.save(name, session.run(["features"], {"tiles": numpy.load("tiles.npy")})[0])
"""


def test_int8_gives_the_same_features_without_vnni(tmp_path):
    source = convert(trace(network("residual")), "m")
    ours = Quantiser(source, integer_steps(source), TILES).graph(1.0)
    # The control: the same graph with weights at int8's limits, which shows that saturation would be seen.
    unguarded = Quantiser(source, integer_steps(source), TILES).graph(1.0)
    for name, value in unguarded.constants.items():
        if value.dtype == np.int8 and value.ndim == 4:
            unguarded.constants[name] = 127 * np.sign(value)
    for name, draft in (("ours", ours), ("unguarded", unguarded)):
        (tmp_path / f"{name}.onnx").write_bytes(draft.model().SerializeToString())
    np.save(tmp_path / "tiles.npy", HELD_OUT)

    subprocess.run(["valgrind", "--tool=none", "--quiet", sys.executable, "-c", SCRIPT], cwd=tmp_path, check=True)

    def gap(name, draft):
        here = draft.run(HELD_OUT)["features"]
        return np.abs(np.load(tmp_path / f"{name}.npy") - here).max() / here.max()

    assert gap("ours", ours) < 0.002
    if gap("unguarded", unguarded) < 0.002:
        pytest.skip("this CPU has no VNNI either, so there is nothing to compare with")
