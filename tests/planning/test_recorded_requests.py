"""Plans and predictions with two profiles of an H200, against the requests that llama-server was timed on there."""

import pandas as pd
import pytest

import workbench as wb
from benchmarks.request_entrants import Request
from benchmarks.request_summary import summarize_entrants

from ..support import DATA, ROOT

FOLDER = ROOT / "data/h200/requests/planner"
PROFILES = {"shipped": "h200", "recorded": wb.Machine.load(FOLDER / "machine.json")}
SERVERS, REQUESTS = (pd.read_csv(FOLDER / f"{name}.csv") for name in ("request_servers", "requests"))
ROUTING = wb.ExpertTrace.load(DATA / "skewed-30b-routing.npz")
DENSE, MOE = "random:llama-8b:Q4_K_M", ROUTING.model_name


def cell(table, model, gib, depth):
    return table[(table["model"] == model) & (table["nominal_gib"] == gib) & (table["depth"] == depth)]


def plan(profile, model, gib, depth, experts=None):
    budget, request = int(cell(SERVERS, model, gib, depth)["budget_bytes"].iloc[0]), Request()
    work = {"objective": "total", "prompt": request.prompt, "reply": request.reply, "experts": experts}
    return wb.plan(model, budget, request.context, depth, PROFILES[profile], engine="llama.cpp", **work)


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("gib", [3.5, 4.5])
def test_a_dense_plan_keeps_its_batch_and_at_depth_all_attention_on_the_gpu(gib, profile):
    shallow, deep = (plan(profile, DENSE, gib, depth) for depth in Request.depths)
    assert deep.placement.gpu_layers == 33 and min(shallow.batch, deep.batch) >= 256


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("depth", Request.depths)
@pytest.mark.parametrize("gib", [6, 10])
def test_a_plan_for_experts_has_the_form_of_a_cache_that_was_timed_near_the_best(gib, depth, profile):
    placement = plan(profile, MOE, gib, depth, ROUTING).placement
    assert placement.moe_cache_mib and placement.rules == wb.Placement.parse("--cpu-moe").rules
    speeds = cell(summarize_entrants(SERVERS, REQUESTS), MOE, gib, depth).set_index("entrant")["plan_ratio"]
    like_plan = f"cache in 100% of the room, CPU share {placement.moe_cache_cpu_share or 0:g}"
    assert speeds.max() / speeds[like_plan] <= 1.05


@pytest.mark.parametrize("gib", [6, 10])
def test_the_shipped_profile_predicts_a_cache_that_leaves_the_drifting_cpu_out(gib):
    """The recorded profile does not: its crossings are too cheap, as docs/predictions.md says."""
    entrant = "cache in 100% of the room, CPU share 0"
    (flags,) = set(cell(SERVERS, MOE, gib, 0).loc[lambda rows: rows["entrant"] == entrant, "flags"])
    replies = cell(REQUESTS, MOE, gib, 0).loc[lambda rows: rows["entrant"] == entrant, "reply_s"]
    depth = Request.prompt + Request.reply // 2
    table = wb.predict(MOE, f"llama-server {flags}", depth=depth, machine="h200", experts=ROUTING)
    assert table["predicted_tokens_per_s"][0] == pytest.approx(Request.reply / replies.mean(), rel=0.05)
