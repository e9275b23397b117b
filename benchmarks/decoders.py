"""What the two hand-written decoding steps gain over the libraries alone, from upload to answer.

    python -m benchmarks.decoders --tiles KATHER_FOLDER

It serves networks that take no time, as they nearly do on a GPU, beside a copy of the code that leaves baseline TIFFs
to tifffile and small PNGs to libspng. Options are those of `benchmarks.serving`.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SWITCHES = {"tiff_baseline.py": "def read_header(data, max_pixels): return None", "common.py": "SMALL_PIXELS = 0"}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "libraries-alone")
        shutil.copytree(ROOT / "app", copy / "app")
        (copy / "models").symlink_to(ROOT / "models")
        for name, line in SWITCHES.items():
            file = copy / "app/histovote/imaging/formats" / name
            file.write_text(f"{file.read_text()}\n{line}\n")
        options = ["--model", "free", "--only", "ours", "--cases", "4x25", "4x25-png", "--checkout", str(copy)]
        subprocess.run([sys.executable, "-m", "benchmarks.serving", *options, *sys.argv[1:]], check=True, cwd=ROOT)


if __name__ == "__main__":
    main()
