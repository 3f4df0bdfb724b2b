"""Runs notebooks again and keeps their outputs, less what only makes sense on this machine or in a live kernel."""

import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat

_WIDGET = "application/vnd.jupyter.widget-view+json"
_NO_FORM = "<p><i>The form appears here when the notebook runs. Below is the page as it was saved.</i></p>"


def run(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "notebooks")
        folder.mkdir()
        nbclient.execute(notebook, cwd=str(folder), record_timing=False, store_widget_state=False)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            # Standard error tells of this machine's downloads and caches, and a finished progress bar is empty.
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
            cell.outputs = [output for output in cell.outputs if "data" not in output or any(output.data.values())]
            for output in cell.outputs:
                if _WIDGET in output.get("data", {}):
                    output.data = {"text/html": _NO_FORM}
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(name, flush=True)
        run(Path(name))
