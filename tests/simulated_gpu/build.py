"""Compiles the C++ half of the simulated GPU. Run it as a script to build ahead of the first use.

It imports nothing from its package, so that it can be a script, and imports torch only when called, because that
import may itself turn the simulator on and call ``build``.
"""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).resolve().parent / "csrc"
OUTPUT = SOURCES.parents[2] / "build" / "simulated_gpu"

# Optimising would make the build much longer, and the arithmetic is done by torch's own kernels anyway.
_FLAGS = ["-std=c++20", "-O0", "-Wall", "-Wextra", "-shared", "-fPIC", "-DUSE_DISTRIBUTED"]


class BuildError(RuntimeError):
    """Not an ImportError, which a program could take to mean that torch is not installed."""


def build() -> Path:
    """Return the library's path. Compile it first, unless that was done for these sources and this torch."""
    import torch

    if torch.version.cuda or torch.version.hip:
        raise BuildError(
            f"The simulated GPU needs the CPU build of torch, but torch {torch.__version__} is built for GPUs. "
            "Install the CPU build (pip install torch --index-url https://download.pytorch.org/whl/cpu), "
            "or take tests/simulated_gpu/activate off PYTHONPATH to use real devices."
        )
    library = OUTPUT / f"library-{_fingerprint(torch.__version__)}.so"
    if not library.exists():
        OUTPUT.mkdir(parents=True, exist_ok=True)
        with open(OUTPUT / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():  # Another process may have built it while this one waited.
                _compile(library, Path(torch.__file__).parent, torch.__version__)
    return library


def _fingerprint(torch_version: str) -> str:
    digest = hashlib.sha256(f"{torch_version} {_FLAGS}".encode())
    for source in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")]):
        digest.update(source.name.encode() + source.read_bytes())
    return digest.hexdigest()[:16]


def _find_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX", "")) or ["g++"]
    if not shutil.which(command[0]):
        raise BuildError(
            f"The simulated GPU needs a C++20 compiler, but {command[0]!r} was not found. "
            "Install g++ (apt-get install g++), or set CXX to a compiler that you have."
        )
    return command


def _compile(library: Path, torch_folder: Path, torch_version: str) -> None:
    unfinished = library.with_suffix(".partial")  # Other processes load the library as soon as it has its name.
    command = [*_find_compiler(), *_FLAGS, "-isystem", str(torch_folder / "include"), str(SOURCES / "library.cpp")]
    command += ["-o", str(unfinished), f"-L{torch_folder / 'lib'}", "-lc10", "-ltorch_cpu"]
    print("Building the simulated GPU, which takes about half a minute.", file=sys.stderr, flush=True)
    if subprocess.run(command).returncode:
        raise BuildError(
            f"The simulated GPU did not compile against torch {torch_version}; the compiler's messages are above. "
            "It needs a C++20 compiler, and the version of torch that constraints.txt names."
        )
    unfinished.rename(library)


if __name__ == "__main__":
    try:
        print(build())
    except BuildError as error:
        sys.exit(str(error))
