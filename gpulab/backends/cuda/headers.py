"""The toolkit's C++ headers: where they are, and whether a source reads anything else."""

import re
from collections.abc import Sequence
from functools import cache as memoize
from pathlib import Path

from cuda import pathfinder

from gpulab import cache

# These have cooperative groups; libcu++ and CUB; and crt/, which mma.h includes.
PACKAGES = ("cudart", "cccl", "nvcc")
_ANGLED = re.compile(r"^[ \t]*#[ \t]*include[ \t]*<(\w[\w/-]*(?:\.\w+)?)>", re.M)
_OUTSIDE_TEXT = re.compile(r"include|import|embed|__DATE__|__TIME")
_OUTSIDE_FLAG = re.compile(r"(^|\s)(-I|@)|include|header|pch|options-file|optf|__DATE__|__TIME")
# One from each package of headers. A header may include those of another package.
_WITNESSES = ("cuda_runtime_api.h", "crt/host_defines.h", "cuda/std/__cccl/version.h")


@memoize
def folders() -> list[str]:
    found = map(pathfinder.find_nvidia_header_directory, PACKAGES)
    return [folder for folder in found if folder]


def stamps(source: str, flags: Sequence[str]) -> list[tuple] | None:
    """A stamp of each header, if all are the toolkit's and nothing else is read.

    NVRTC doesn't say which files it read, so any other source can't be cached.
    """
    text = re.sub(r"\\\s*\n", "", source)
    if _OUTSIDE_TEXT.search(_ANGLED.sub("", text)) or any(map(_OUTSIDE_FLAG.search, flags)):
        return None
    if not (names := _ANGLED.findall(text)):
        return []
    if not all(map(_files, names)):
        return None
    return [cache.stamp(path) for name in (*names, *_WITNESSES) for path in _files(name)]


def _files(name: str) -> list[Path]:
    return [path for folder in folders() if (path := Path(folder, name)).is_file()]
