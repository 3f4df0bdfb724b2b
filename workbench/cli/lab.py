"""`workbench lab`: JupyterLab, open at the start notebook."""

import importlib.util
import os
import sys
from pathlib import Path
from urllib.parse import quote

from ..common.progress import notice
from ..common.shipped import IS_CHECKOUT, NOTEBOOKS
from ..common.storage import replacing
from ..errors import WorkbenchError

FOLDER = Path("workbench-notebooks")
START = "00_start.ipynb"


def bring_notebooks() -> Path:
    """The folder of notebooks below the working directory. Missing files are copied there; none is replaced."""
    if IS_CHECKOUT and NOTEBOOKS.is_relative_to(Path.cwd()):
        return NOTEBOOKS.relative_to(Path.cwd())
    for source in NOTEBOOKS.glob("*.ipynb"):
        if not os.path.lexists(target := FOLDER / "notebooks" / source.name):
            with replacing(target) as partial:
                partial.write_bytes(source.read_bytes())
    return FOLDER / "notebooks"


def open_lab(arguments: list[str]) -> None:
    """Become JupyterLab. It opens the start notebook, unless the first argument is a file or folder."""
    if importlib.util.find_spec("jupyterlab") is None:
        raise WorkbenchError(f"JupyterLab is missing; run `{sys.executable} -m pip install jupyterlab ipywidgets`")
    if not (arguments and os.path.exists(arguments[0])):
        notebooks = bring_notebooks()
        notice(f"The notebooks are in {notebooks}")
        arguments = [f"--LabApp.default_url=/lab/tree/{quote((notebooks / START).as_posix())}", *arguments]
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", *arguments])
