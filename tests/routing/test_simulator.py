"""The policies, against naive versions of them, brute force, and the known figures for real routing."""

import functools
import itertools

import numpy as np
import pytest

from workbench.errors import WorkbenchError
from workbench.routing import DecayingCounts, ExpertCounts, ExpertTrace, FixedSet, LeastRecentlyUsed, LlamaCppPolicy
from workbench.routing.policies import OfflineOptimum
from workbench.routing.simulator import simulate
from workbench.routing.warm import MOST_CHOICES, warm_hit_rate

from ..support import DATA, shared


def skewed(tokens, blocks, experts, used, seed=0, skew=1.0):
    rng = np.random.default_rng(seed)
    scores = skew * rng.normal(size=(blocks, experts)) + rng.gumbel(size=(tokens, blocks, experts))
    return np.argsort(-scores)[..., :used]


def events(choices):
    for token, row in enumerate(choices.tolist()):
        for block, chosen in enumerate(row):
            yield token, block, [(block, expert) for expert in chosen]


def naive_lru(choices, slots):
    cache, hits = [], np.zeros(len(choices), int)
    for token, _, chosen in events(choices):
        found = [key for key in chosen if key in cache]
        hits[token] += len(found)
        newest = (found + [key for key in chosen if key not in found])[:slots]
        cache = ([key for key in cache if key not in chosen] + newest)[-slots:]
    return hits


def naive_decay(choices, slots, half_life):
    cache, uses, hits = set(), {}, np.zeros(len(choices), int)
    for token, _, chosen in events(choices):
        hits[token] += len(cache.intersection(chosen))
        for key in chosen:
            uses[key] = uses.get(key, 0) + 2 ** (token / half_life)
        cache = set(sorted(cache.union(chosen), key=lambda key: (uses[key], key))[-slots:])
    return hits


def naive_llama_cpp(choices, slots, cpu_share):
    """Scans the whole cache for each victim."""
    cache, counts, last, clocks, owed = [], {}, {}, [0] * choices.shape[1], [0] * choices.shape[1]
    hits, uploads = np.zeros((2, len(choices)), int)

    def level(key):
        return min(7, int(np.log2(counts[key])))

    for token, block, chosen in events(choices):
        for key in chosen:
            decay = np.float32(2 ** ((last.get(key, 0) - token) / 128))
            counts[key], last[key] = counts.get(key, np.float32(0)) * decay + np.float32(1), token
        found = [key for key in chosen if key in cache]
        cache = [key for key in cache if key not in found] + found
        missed = sorted(set(chosen) - set(found), key=lambda key: (counts[key], key))
        owed[block] += len(missed) * round(cpu_share * 65536) * (len(cache) == slots)
        for key in sorted(missed[owed[block] >> 16 :]):
            if len(cache) == slots:
                others = [other for other in cache if other not in chosen]
                cache.remove(max(others, key=lambda k: ((clocks[k[0]] - last[k]) / 2 ** level(k), -level(k))))
            cache.append(key)
            uploads[token] += 1
        owed[block] &= 0xFFFF
        clocks[block] += 1
        hits[token] += len(found)
    return hits, uploads


@pytest.mark.parametrize("slots", [2, 7, 20])
def test_lru_and_decaying_counts_equal_their_naive_versions(slots):
    choices = skewed(120, 3, 12, 3)
    assert (simulate(choices, 12, slots, LeastRecentlyUsed()).hits == naive_lru(choices, slots)).all()
    assert (simulate(choices, 12, slots, DecayingCounts(7.3)).hits == naive_decay(choices, slots, 7.3)).all()


@pytest.mark.parametrize(("slots", "cpu_share"), [(3, 0), (10, 0), (10, 0.7), (16, 0.3), (10, 1)])
def test_llama_cpps_policy_equals_its_naive_version(slots, cpu_share):
    choices = skewed(400, 2, 12, 3, skew=2)  # long enough for a count to reach the last class
    outcome = simulate(choices, 12, slots, LlamaCppPolicy(cpu_share))
    assert np.array_equal(outcome, naive_llama_cpp(choices, slots, cpu_share))


def test_llama_cpp_leaves_a_cache_unused_that_cannot_hold_one_blocks_choices():
    assert not np.any(simulate(np.tile([[[0, 1, 2]]], (9, 1, 1)), 4, 2, LlamaCppPolicy()))


@pytest.mark.parametrize(("seed", "slots"), list(itertools.product(range(4), [1, 2, 3, 4])))
def test_the_optimum_and_the_fixed_set_equal_brute_force(seed, slots):
    choices = skewed(7, 2, 4, 2, seed, skew=0.5)
    steps = [frozenset(chosen) for _, _, chosen in events(choices)]

    @functools.cache
    def most_hits(step, cache):
        if step == len(steps):
            return 0
        options = cache | steps[step]
        kept = itertools.combinations(options, min(slots, len(options)))
        return len(cache & steps[step]) + max(most_hits(step + 1, frozenset(each)) for each in kept)

    assert simulate(choices, 4, slots, OfflineOptimum(choices, 4)).hits.sum() == most_hits(0, frozenset())
    sets = itertools.combinations(frozenset.union(*steps), slots)
    best = max(sum(len(step.intersection(members)) for step in steps) for members in sets)
    counts = ExpertTrace(choices, 4).counts()
    assert counts.expected_hit_rate(slots / 8) == pytest.approx(best / choices.size)
    assert simulate(choices, 4, slots, FixedSet(counts)).hits.sum() == best - slots  # each is uploaded once


def test_the_table_has_a_labelled_row_for_each_policy_and_share():
    choices = skewed(40, 4, 16, 4)
    table = ExpertTrace(choices, 16).hit_rates([0, 0.19, 0.5, 1])
    assert list(table) == ["policy", "share", "slots", "simulated_hit_pct", "simulated_uploads_per_token"]
    rates = table.pivot(index="slots", columns="policy", values="simulated_hit_pct")
    assert list(rates.index) == [0, 12, 32, 64] and (rates.max(axis=1) == rates["optimum"]).all()
    distinct = len({key for _, _, chosen in events(choices) for key in chosen})
    assert not rates.loc[0].any() and np.allclose(rates.loc[64], 100 - 100 * distinct / choices.size)
    assert rates.loc[12, "lru"] == 0  # the other three blocks push out what a block chose


def test_granites_hit_rates_are_the_known_ones():
    with np.load(DATA / "granite-routing.npz") as case:
        traces = [ExpertTrace(case[f"{text}.experts"], 32) for text in ("prose", "code")]
    rates = [trace.hit_rates(0.25, ["decay", "lru"], warm_up=128)["simulated_hit_pct"] for trace in traces]
    assert np.mean(rates, axis=0) == pytest.approx([51, 42], abs=0.5)


@pytest.mark.parametrize(("name", "known"), [("qwen3-30b-a3b", [86, 96]), ("gemma4-26b-a4b", [82, 96])])
def test_larger_models_hit_rates_are_the_known_ones(name, known):
    trace = ExpertTrace(np.load(shared(f"routing/{name}.npz"))["experts"], 128)
    rates = trace.hit_rates([0.25, 0.5], DecayingCounts(16), warm_up=32)["simulated_hit_pct"]
    assert list(rates) == pytest.approx(known, abs=0.5)


def test_the_expected_hit_rate_is_near_a_full_simulation_and_reads_a_bounded_part(monkeypatch):
    trace, simulated = ExpertTrace(skewed(600, 24, 32, 4), 32), []

    def spy(experts, *arguments):
        simulated.append(experts.size)
        return warm_hit_rate(experts, *arguments)

    monkeypatch.setattr("workbench.routing.warm.warm_hit_rate", spy)
    rates = [trace.expected_hit_rate(share) for share in np.linspace(0, 1, 101)]
    assert rates[0] == 0 and rates[-1] == 1 and rates == sorted(rates)
    assert len(simulated) == 8 and max(simulated) <= MOST_CHOICES
    full = trace.hit_rates(0.3, "llama.cpp", warm_up=200)["simulated_hit_pct"][0] / 100
    assert rates[30] == pytest.approx(full, abs=0.02)


@pytest.mark.parametrize("share", [0.6, 0.8])
def test_a_large_caches_misses_are_expected_between_the_simulated_sizes(share):
    trace = ExpertTrace(skewed(256, 16, 64, 4), 64)
    misses = 1 - warm_hit_rate(trace.experts, 64, round(share * 16 * 64))
    assert 1 - trace.expected_hit_rate(share) == pytest.approx(misses, rel=0.05)


def test_a_cpu_share_keeps_rare_experts_out_of_the_expected_cache():
    trace = ExpertTrace(skewed(600, 8, 64, 4, skew=0.6), 64)
    full = trace.hit_rates(0.25, LlamaCppPolicy(0.7), warm_up=200)["simulated_hit_pct"][0] / 100
    assert trace.expected_hit_rate(0.25, cpu_share=0.7) == pytest.approx(full, abs=0.02)
    assert trace.expected_hit_rate(0.25, cpu_share=0.7) > trace.expected_hit_rate(0.25) + 0.02


def test_a_short_trace_of_even_routing_expects_the_share_that_is_cached():
    trace = ExpertTrace(skewed(32, 64, 256, 4, skew=0), 256)  # it never fills half of an empty cache
    assert [trace.expected_hit_rate(share) for share in (0.25, 0.7)] == pytest.approx([0.25, 0.7], abs=0.03)


class FirstCome:
    def start(self, slots, blocks, experts_per_block):
        self.free = slots

    def update(self, block, chosen, missed):
        admitted = missed[: self.free]
        self.free -= len(admitted)
        return admitted, []


def test_a_users_policy_is_started_afresh_for_each_size():
    trace = ExpertTrace([[[0, 1]], [[1, 2]], [[0, 2]], [[3, 0]]])
    table = trace.hit_rates([0.25, 0.5], FirstCome())
    assert list(table["policy"]) == ["FirstCome"] * 2 and list(table["simulated_hit_pct"]) == [25, 37.5]
    assert list(table["simulated_uploads_per_token"]) == [0.25, 0.5]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [(None, "must return"), (([3], []), "admits [3]"), (([], [2]), "evicts [2]"), (([0, 1], []), "2 experts in 1")],
)
def test_a_policy_that_cheats_is_stopped(changes, cause):
    policy = FirstCome()
    policy.update = lambda *_: changes
    with pytest.raises(WorkbenchError, match="the policy FirstCome") as error:
        ExpertTrace([[[0, 1]]], 4).hit_rates(0.25, policy)
    assert cause in str(error.value)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda trace: trace.hit_rates(25), "from 0 to 1"),
        (lambda trace: trace.hit_rates([]), "empty"),
        (lambda trace: trace.hit_rates(0.5, "fifo"), "one of fixed, lru"),
        (lambda trace: trace.hit_rates(0.5, FirstCome), "an object with the methods"),
        (lambda trace: trace.hit_rates(warm_up=2), "warm_up must be at most 1"),
        (lambda trace: trace.hit_rates(0.5, FixedSet(ExpertCounts([[1, 2]]))), "1 blocks of 2 experts"),
        (lambda trace: trace.expected_hit_rate(float("nan")), "from 0 to 1"),
        (lambda trace: trace[:0].expected_hit_rate(0.5), "no tokens"),
        (lambda trace: trace.counts().hit_rates(0.5, "lru"), "counts have no order"),
        (lambda trace: DecayingCounts(0), "half_life"),
        (lambda trace: LlamaCppPolicy(70), "cpu_share"),
    ],
)
def test_bad_arguments_are_refused(call, cause):
    with pytest.raises(WorkbenchError, match=cause):
        call(ExpertTrace([[[0, 1]], [[1, 2]]], 4))
