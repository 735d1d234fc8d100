"""Builds the plugin for llama.cpp, as build/llama/libggml-spanstep.so.

With no argument it is for the llama-cpp-python of this Python, and is installed beside that with
the module spanstep_llama.
"""

import argparse
import importlib.metadata
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build" / "llama"
RELEASE_URL = "https://github.com/ggml-org/llama.cpp/archive/refs/tags/{}.tar.gz"


def run(*command: object, folder: Path | None = None) -> None:
    subprocess.run([str(word) for word in command], check=True, cwd=folder, stdout=sys.stderr)


def sources_of(version: str) -> Path:
    """Downloads a release of llama.cpp or of llama-cpp-python, once, and gives its top folder."""
    folder = ROOT / "build" / "sources" / version
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        room = Path(name)
        if version.startswith("b"):
            urllib.request.urlretrieve(RELEASE_URL.format(version), room / "release.tar.gz")
        else:
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", room]
            run(*pip, "--no-binary", "llama-cpp-python", f"llama-cpp-python=={version}")
        (room / "unpacked").mkdir()
        run("cmake", "-E", "tar", "xf", next(room.glob("*.tar.gz")), folder=room / "unpacked")
        return next((room / "unpacked").iterdir()).rename(folder)


def build(host: str) -> Path:
    """`host` is a version, or a folder of sources."""
    is_version = re.fullmatch(r"b\d+|\d+(\.\d+)+", host) and not Path(host).is_dir()
    top = sources_of(host) if is_version else Path(host).expanduser().resolve()
    if (top / "vendor" / "llama.cpp").is_dir():
        top = top / "vendor" / "llama.cpp"
    run("cmake", "-S", ROOT, "--preset", "llama", f"-DSPANSTEP_LLAMA_SOURCE={top}")
    run("cmake", "--build", BUILD, "--target", "ggml-spanstep")
    return BUILD / "libggml-spanstep.so"


def install() -> None:
    try:
        plugin = build(importlib.metadata.version("llama-cpp-python").split("+")[0])
    except importlib.metadata.PackageNotFoundError:
        sys.exit(f"error: {sys.executable} has no llama-cpp-python; install it, or name a host")
    for file in (plugin, Path(__file__).with_name("spanstep_llama.py")):
        target = Path(sysconfig.get_path("platlib")) / file.name
        target.unlink(missing_ok=True)  # A running program keeps the old file.
        shutil.copy(file, target)
    print("Installed. In Python: import spanstep_llama; spanstep_llama.load()")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    about = "llama.cpp's source folder, or a version such as b9222 or llama-cpp-python's 0.3.24"
    parser.add_argument("host", nargs="?", help=about)
    host = parser.parse_args().host
    try:
        print(build(host)) if host else install()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
