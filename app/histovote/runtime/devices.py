"""Finds out whether an NVIDIA GPU can be tried, and loads its libraries."""

import contextlib
import ctypes
import io
import sys
from functools import cache

import onnxruntime

PROVIDER = "CUDAExecutionProvider"


@cache
def why_no_gpu() -> str | None:
    """What rules a GPU out, or None. It asks the driver, since the runtime lists CUDA even where there is none."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed (a container needs --gpus all)"
    count = ctypes.c_int(0)
    if (status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))) or not count.value:
        return f"the NVIDIA driver finds no usable GPU (CUDA status {status}; see nvidia-smi and CUDA_VISIBLE_DEVICES)"
    return None


@cache
def why_no_libraries() -> str | None:
    """Load the CUDA libraries, from pip's packages or the system. Returns what is missing, or None."""
    if PROVIDER not in onnxruntime.get_available_providers():
        return "this build of ONNX Runtime has no CUDA. Uninstall onnxruntime, then reinstall onnxruntime-gpu"
    # It reports by printing, which would end up among the results of `histovote predict`.
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        onnxruntime.preload_dlls()
    failures = [line for line in printed.getvalue().splitlines() if line.startswith("Failed to load")]
    return f"its libraries are missing: install histovote[cuda] ({failures[0]})" if failures else None
