import re

import matplotlib.pyplot as plt
import pandas as pd
import pytest

import workbench as wb

from ..conftest import GPU
from ..support import ROOT

EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "ops.md").read_text(), re.DOTALL)


@pytest.mark.filterwarnings("ignore:other programs kept")
def test_the_examples_run():
    names = {}
    for example in EXAMPLES:
        if "import cupy" not in example:
            exec(example, names)
    plt.close("all")
    assert names["y"].shape == (8, 16, 16, 16) and names["in_numpy"].nmse <= 1e-12


@GPU
def test_the_cuda_example_runs():
    names = {"wb": wb}
    exec(next(example for example in EXAMPLES if "import cupy" in example), names)
    assert names["in_cuda"].nmse == 0


def test_recorded_tables_name_their_machine():
    tables = [pd.read_csv(path) for path in (ROOT / "data" / "ops").glob("*.csv")]
    assert len(tables) >= 4 and all(table["machine"].str.contains("NVIDIA").all() for table in tables)
