"""The C kernels, once for each instruction set. They need neither torch nor Python's headers, and may fail to build."""

import platform
import runpy
import sys
from pathlib import Path

from setuptools import Extension, setup

FLAGS = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    FLAGS["avx2"] = ["-mavx2", "-mfma"]
    FLAGS["avx512"] = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mprefer-vector-width=512"]
THREADS = ["-fopenmp"] if sys.platform == "linux" else ["-fopenmp-simd"]  # Apple's compiler has no threads
# Not -ffast-math: a diverged model's NaN has to reach the loss.
COMMON = ["-O3", "-g0", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math", "-fno-wrapv"]
DIGEST = runpy.run_path("nightloop/kernels/digest.py")["sources_digest"]()


def sources(pattern):
    return sorted(path.as_posix() for path in Path("nightloop/kernels").glob(pattern))


setup(
    ext_modules=[
        Extension(
            f"nightloop.kernels._{name}",
            sources("*.c"),
            depends=sources("*.h"),
            define_macros=[("SOURCES_DIGEST", str(DIGEST))],
            extra_compile_args=[*COMMON, *flags, *THREADS],
            extra_link_args=THREADS,
            libraries=["m"],
            optional=True,
        )
        for name, flags in FLAGS.items()
    ]
)
