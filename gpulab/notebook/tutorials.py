"""Finds the tutorials and copies them to where a user can edit them."""

import os
import shutil
from pathlib import Path

from gpulab.errors import Error

DEFAULT_FOLDER = "gpulab-tutorials"


def tutorials() -> list[Path]:
    """A wheel has them inside the package, and a checkout beside it."""
    package = Path(__file__).parent.parent
    folder = (
        package / "tutorials" if (package / "tutorials").is_dir() else package.parent / "notebooks"
    )
    return sorted(folder.glob("*.ipynb"))


def copy_tutorials(folder: Path) -> Path:
    """Leaves any file that is there already. Returns the first tutorial's copy."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for tutorial in tutorials():
            if not os.path.lexists(folder / tutorial.name):
                shutil.copyfile(tutorial, folder / tutorial.name)
    except OSError as error:
        raise Error(f"Can't copy the tutorials to {folder}: {error.strerror}.") from None
    return folder / tutorials()[0].name
