"""Where the notebooks and their recorded examples lie: inside the package in a wheel, and beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
IS_CHECKOUT = not (_PACKAGE / "examples").is_dir()
_ROOT = _PACKAGE.parent if IS_CHECKOUT else _PACKAGE / "examples"
NOTEBOOKS, EXAMPLES = _ROOT / "notebooks", _ROOT / "data" / "examples"
