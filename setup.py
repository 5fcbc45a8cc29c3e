"""Builds csrc/ once for each instruction set. Everything else about the package is in pyproject.toml."""

import copy
import os
import platform
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
AVX512BF16 = [*AVX512, "-mavx512vnni", "-mavx512bf16"]
X86 = {
    "avx2": AVX2,
    "avxvnni": [*AVX2, "-mavxvnni"],
    "avx512": AVX512,
    "avx512vnni": [*AVX512, "-mavx512vnni"],
    "avx512bf16": AVX512BF16,
    "amx": [*AVX512BF16, "-mamx-tile", "-mamx-bf16"],
}
ARM = {"neon": [], "neondot": ["-march=armv8.2-a+dotprod"]}
BY_MACHINE = {"x86_64": X86, "amd64": X86, "aarch64": ARM, "arm64": ARM}
VARIANTS = {"portable": ["-DFASTDECODE_PORTABLE"], **BY_MACHINE.get(platform.machine().lower(), {})}
FLAGS = ["-std=c++17", "-O2", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"]


class BuildKernels(build_ext):
    """The results are plain shared libraries, loaded with ctypes: they link neither torch nor Python."""

    def build_extensions(self) -> None:
        self.parallel = os.cpu_count()
        openmp = ["-fopenmp"] if self.has_openmp() else []
        for extension in self.extensions:
            extension.extra_compile_args += openmp
            extension.extra_link_args += openmp
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        own = copy.copy(self)  # the variants share their sources, so each needs a folder for its objects
        own.build_temp = os.path.join(self.build_temp, extension.name)
        build_ext.build_extension(own, extension)

    def get_export_symbols(self, extension: Extension) -> list[str]:
        return []

    def has_openmp(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cpp")
            source.write_text("#include <omp.h>\nint threads() { return omp_get_max_threads(); }\n")
            try:
                self.compiler.compile([str(source)], output_dir=folder, extra_postargs=["-fopenmp"])
            except (CCompilerError, BaseError, OSError):
                return False
        return True


def kernels(variant: str) -> Extension:
    return Extension(
        f"fastdecode.native._{variant}",
        sources=sorted(map(str, Path("csrc").glob("*.cpp"))),
        depends=sorted(map(str, Path("csrc").glob("*.h"))),
        extra_compile_args=[*FLAGS, *VARIANTS[variant]],
        language="c++",
        optional=True,  # without a compiler the package still installs, and uses the reference ops
        py_limited_api=True,
    )


if __name__ == "__main__":
    setup(
        ext_modules=[kernels(variant) for variant in VARIANTS],
        cmdclass={"build_ext": BuildKernels},
        options={"bdist_wheel": {"py_limited_api": "cp310"}},
    )
