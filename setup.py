"""The C kernels, once for each instruction set. They need neither torch nor Python's headers, and may fail to build."""

import platform
import sys
from pathlib import Path

from setuptools import Extension, setup

FLAGS = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    FLAGS["avx2"] = ["-mavx2", "-mfma"]
    FLAGS["avx512"] = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"]
THREADS = ["-fopenmp"] if sys.platform == "linux" else []  # Apple's compiler has no OpenMP

setup(
    ext_modules=[
        Extension(
            f"nightloop.kernels._{name}",
            sorted(path.as_posix() for path in Path("nightloop/kernels").glob("*.c")),
            depends=["nightloop/kernels/vector.h"],
            extra_compile_args=["-O3", "-std=gnu11", "-ffp-contract=fast", *flags, *THREADS],
            extra_link_args=THREADS,
            optional=True,
        )
        for name, flags in FLAGS.items()
    ]
)
