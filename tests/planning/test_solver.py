import itertools
import random

import pytest

from workbench.planning.solver import PerDevice, Site, Solver, StagePrice

from ..selection import cases

MIB = 2**20
FREE, GPU, HOST, LAYER = Site.FREE, Site.GPU, Site.HOST, Site.LAYER


def instance(rng):
    """Few distinct sizes and times, so that ties are common; some stages are slower on the GPU."""
    sizes = [rng.randrange(1, 40) * MIB + rng.randrange(2) * 4096 for _ in range(4)]
    return [
        StagePrice(site, rng.choice(sizes), rng.randrange(60), rng.randrange(20), rng.randrange(25), rng.random() < 0.5)
        for site in rng.choices([FREE, LAYER, HOST, GPU], [6, 4, 1, 0.3], k=rng.randrange(1, 11))
    ]


def every_choice(items):
    """The bytes and the time of each, by where -ngl begins and each stage's device."""
    choices = {}
    for begin in [None, *(index for index, item in enumerate(items) if item.may_begin)]:
        options = [
            {HOST: [False], GPU: [True], FREE: [False, True], LAYER: [begin is not None and index >= begin]}[item.site]
            for index, item in enumerate(items)
        ]
        for on_gpu in itertools.product(*options):
            nbytes = sum(item.nbytes for item, there in zip(items, on_gpu, strict=True) if there)
            time = sum(
                (item.gpu_ns if there else item.cpu_ns) + item.crossing_ns * (there != before)
                for item, there, before in zip(items, on_gpu, (False, *on_gpu), strict=False)
            )
            choices[begin, on_gpu] = nbytes, time
    return choices


@pytest.mark.parametrize("instances", cases([100], [500]))
@pytest.mark.parametrize("with_ram_budget", [False, True])
def test_the_solver_equals_brute_force(with_ram_budget, instances):
    rng, outcomes = random.Random(6), set()
    for _ in range(instances):
        items = instance(rng)
        choices, total = every_choice(items), sum(item.nbytes for item in items)
        scratch = [PerDevice(rng.choice([0, 0, 3, 9]) * MIB, rng.choice([0, 0, 5]) * MIB) for _ in items]
        solver = Solver(items, reach=rng.randrange(40 * MIB))
        for budget in (rng.randrange(total // MIB + 12) * MIB + 2**19 for _ in range(3)):
            floor = budget - rng.randrange(10, 40) * MIB if with_ram_budget else 0
            fitting = {
                (begin, on_gpu): (nbytes, time)
                for (begin, on_gpu), (nbytes, time) in choices.items()
                if floor <= nbytes <= budget - max(need[there] for need, there in zip(scratch, on_gpu, strict=True))
            }
            best = solver.best(budget, scratch, floor)
            assert (best and best.time_ns) == min((time for _, time in fitting.values()), default=None)
            assert not best or fitting[best.begins_at, best.on_gpu] == (best.nbytes, best.time_ns)
            outcomes.add(bool(best))
    assert outcomes == {False, True}
