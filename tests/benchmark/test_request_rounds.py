"""Who meets whom in the contest of whole requests, with servers that answer at once and report a set speed."""

from types import SimpleNamespace

import pandas as pd
import pytest

from benchmarks import whole_requests
from benchmarks.llama_servers import Reply
from benchmarks.request_entrants import FIT, PINNED_FIT, PLAN, Entrant, Request

S_PER_TOKEN = {FIT: 2.0, PINNED_FIT: 1.5, "near": 0.95, "also near": 1.05, "far": 1.3, PLAN: 1.0}
ALL_ROUNDS = {FIT: 1, PINNED_FIT: 1, "near": 5, "also near": 5, "far": 1}


class Server:
    def __init__(self, command, variables, slots_folder):
        self._s_per_token = S_PER_TOKEN[command[3]]

    def wait(self, is_far_enough=None):
        pass

    def complete(self, prompt, count, reuses_cache=True):
        return Reply([300] * count, len(prompt), 0.0, self._s_per_token)

    def stop(self):
        return 1


def entrant(name, vram=None):
    return Entrant(name, (0,), [name], ram_bytes=1)


@pytest.fixture
def contest(tmp_path, monkeypatch):
    monkeypatch.setattr(whole_requests, "LlamaServer", Server)
    monkeypatch.setattr(whole_requests, "gpu_memory", lambda: SimpleNamespace(used=0, free=0))
    entrants = SimpleNamespace(
        program="llama-server",
        machine=SimpleNamespace(title="PC"),
        model=SimpleNamespace(name="model", path="model.gguf", config=SimpleNamespace(vocab_size=1000)),
        request=Request(16, 16, (0,)),
        fitted=entrant,
        within=lambda budget: ([entrant(PLAN)], [entrant(name) for name in ("near", "also near", "far")]),
    )

    def run(seconds, servers_at_once):
        whole_requests.Contest(tmp_path, entrants, 1.0, tmp_path).run(seconds, servers_at_once)
        return pd.read_csv(tmp_path / "requests.csv")

    return run


def rounds_of_rivals(requests):
    return requests["entrant"].value_counts().drop(PLAN).to_dict()


@pytest.mark.parametrize("servers_at_once", [2, 3, 4, 5])
def test_the_nearest_rivals_run_every_round_whatever_heat_they_were_in(contest, servers_at_once):
    requests = contest(3600, servers_at_once)
    assert rounds_of_rivals(requests) == ALL_ROUNDS
    plans_in_round = (requests["entrant"] == PLAN).groupby([requests["heat"], requests["round"]]).sum()
    assert (plans_in_round == 1).all()


def test_rivals_that_are_still_loaded_need_no_other_heat(contest):
    assert set(contest(3600, 5)["heat"]) == {0}


def test_a_second_run_adds_the_rounds_that_had_no_time_and_a_third_adds_nothing(contest):
    first = contest(0, 4)
    assert rounds_of_rivals(first) == dict.fromkeys(ALL_ROUNDS, 1)
    second = contest(3600, 4)
    assert rounds_of_rivals(second) == ALL_ROUNDS
    pd.testing.assert_frame_equal(second[: len(first)], first)
    pd.testing.assert_frame_equal(contest(3600, 4), second)
