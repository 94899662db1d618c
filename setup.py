"""Builds the kernels. They use torch's stable ABI, so one binary serves every supported torch.

Every library is optional: without one fdds still runs, on the reference ops, and says why.
"""

import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from importlib.util import find_spec
from os import cpu_count, environ
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

TORCH = Path(find_spec("torch").origin).parent
COMMON_FLAGS = ["-std=c++20", "-DTORCH_TARGET_VERSION=0x020a000000000000", f"-I{TORCH / 'include'}"]

# One library per instruction set; csrc/levels.cpp says at run time which of them the processor can run.
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
X86_LEVELS = {"_cpu_avx2": AVX2, "_cpu_avx512": AVX512, "_cpu_avx512bf16": [*AVX512, "-mavx512bf16"]}

CUDA_ARCHITECTURES = (75, 80, 86, 89, 90)


def files(*patterns: str) -> list[str]:
    return sorted(path.as_posix() for pattern in patterns for path in Path().glob(pattern))


def cpu_library(name: str, instructions: list[str]) -> Extension:
    flags = ["-O2", "-g0", "-ffp-contract=fast", "-fvisibility=hidden", f"-DFDDS_LIBRARY=fdds{name}"]
    flags += ["-Wno-uninitialized", "-Wno-maybe-uninitialized"]  # GCC 12 trips over its own AVX-512 headers
    return Extension(
        f"fdds.{name}",
        files("csrc/*.cpp"),
        depends=files("csrc/*.h", "setup.py"),
        extra_compile_args=[*COMMON_FLAGS, *flags, *instructions],
        library_dirs=[str(TORCH / "lib")],
        libraries=["torch_cpu"],
        py_limited_api=True,
        optional=True,
    )


def find_nvcc() -> str | None:
    return shutil.which("nvcc") or shutil.which(
        "nvcc", path=f"{environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"
    )


def libraries() -> list[Extension]:
    levels = {"_cpu": []} | (X86_LEVELS if platform.machine() == "x86_64" else {})
    found = [cpu_library(name, instructions) for name, instructions in levels.items()]
    # Apart from the CPU's, since it loads only with a CUDA build of torch.
    if find_nvcc() and (sources := files("csrc/cuda/*.cu")):
        depends = files("csrc/cuda/*", "setup.py")
        found.append(Extension("fdds._cuda", sources, depends=depends, py_limited_api=True, optional=True))
    return found


class BuildKernels(build_ext):
    def build_extensions(self) -> None:
        # The libraries share their sources, so each gets a builder with its own folder of object files.
        def build(library: Extension) -> None:
            builder = copy(self)
            builder.build_temp = str(Path(self.build_temp, library.name))
            builder.extensions = [library]
            build_ext.build_extensions(builder)

        with ThreadPoolExecutor(cpu_count()) as pool:
            list(pool.map(build, self.extensions))

    def build_extension(self, library: Extension) -> None:
        if library.name != "fdds._cuda":
            return super().build_extension(library)
        # nvcc links too: it knows where its toolkit lies, even when the one on the path is a wrapper.
        target = Path(self.get_ext_fullpath(library.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        codes = [f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in CUDA_ARCHITECTURES]
        codes.append("-gencode=arch=compute_{0},code=compute_{0}".format(CUDA_ARCHITECTURES[-1]))
        flags = ["-O3", "-DUSE_CUDA", "--shared", "--threads=0", "-Xcompiler=-fPIC,-fvisibility=hidden"]
        links = [f"-L{TORCH / 'lib'}", "-ltorch_cpu", "-ltorch_cuda"]
        try:
            command = [find_nvcc(), *COMMON_FLAGS, *flags, *codes, *library.sources, *links, "-o", target]
            subprocess.run(command, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(str(error)) from error


setup(
    packages=[*find_packages(include=["fdds", "fdds.*"]), "fdds.kernels"],
    package_dir={"fdds.kernels": "kernels"},
    package_data={"": ["py.typed", "*.html", "templates/*.html"]},
    include_package_data=False,
    ext_modules=libraries(),
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp314"}},
)
