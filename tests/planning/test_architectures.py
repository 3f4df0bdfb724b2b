"""Every architecture that llama.cpp's test-llama-archs writes, against what llama-fit-params gives for it."""

import shlex

import pandas as pd
import pytest

import workbench as wb
from benchmarks.architecture_caches import write_models
from workbench.common.units import MIB
from workbench.sources.outline import outline

from ..selection import cases
from ..support import DATA, shared

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")
RECORDED = pd.read_csv(DATA / "architecture-caches.csv", index_col="name")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    paths = write_models(shared("architectures.npz"), shared("architectures.csv"), tmp_path_factory.mktemp("models"))
    return {name: outline(path) for name, path in paths.items()}


def misses(models, setting, expected_mib):
    """Those that are off by more than 2% and 1 MiB. The recorded figures are rounded down."""
    words = shlex.split(setting)
    given = dict(zip(words[::2], words[1::2], strict=False))
    placement = wb.Placement(
        gpu_layers=0, kv_types=(given["-ctk"], given["-ctv"]), slots=int(given["-np"]), swa_full="--swa-full" in words
    )
    off = {}
    for name, expected in expected_mib.dropna().items():
        table = wb.footprint(models[name], placement, int(given["-c"]), int(given["-ub"]), engine="llama.cpp")
        mib = table["bytes"][table["kind"].isin(["kv", "state"])].sum() // MIB
        if abs(mib - expected) > max(0.02 * expected, 1):
            off[name] = mib, expected
    return off


def test_caches_have_the_published_sizes(models):
    published = pd.read_csv(shared("architectures.csv"), index_col="name")["cache_mib"]
    assert len(published) == 150 and misses(models, "-c 65536 -ub 512 -np 1 -ctk f16 -ctv f16", published) == {}


@pytest.mark.parametrize("setting", RECORDED.columns)
def test_caches_have_llama_cpps_sizes_at_other_settings(models, setting):
    assert RECORDED[setting].count() > 130 and misses(models, setting, RECORDED[setting]) == {}


def test_every_tensor_is_counted(models):
    for name, model in models.items():
        table = wb.footprint(model, "gpu", 256).query("kind == 'weight'")
        if table.attrs["unknown"]:
            assert set(table["name"]) == set(model.tensors), name
            on_host = set(table["name"][table["device"] == "cpu"].str.split(".").str[0])
            assert on_host <= {"token_embd", "per_layer_token_embd", "position_embd", "value_embd"}, name


@pytest.mark.parametrize("part", cases([0], [1, 2]))
def test_every_model_is_planned(models, part):
    machine = wb.Machine.describe(gpu="RTX 3060 12GB", ram="32GiB")
    for name, model in list(models.items())[part::3]:
        plan = wb.plan(model, context=256, machine=machine, batch=256)
        assert 0 < plan.predicted_low_tokens_per_s < plan.predicted_high_tokens_per_s, name
        assert plan.placement.warnings(model) == [], name
