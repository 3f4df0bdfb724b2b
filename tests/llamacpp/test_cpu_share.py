import pytest

import workbench as wb
from workbench.hardware.demands import Demand
from workbench.llamacpp.costs import LlamaCppCosts
from workbench.llamacpp.cpu_share import SharedMisses

COSTS = LlamaCppCosts(wb.Machine.describe("3060 12gb", cores=8, memory="DDR5-6000", pcie="4.0x16"))
EXPERT_BYTES = 1e6
ON_GPU = Demand("gpu experts matvec", 1)
ONE_ON_CPU = Demand("cpu experts matvec", 0, 0, 60)
(ONE_UPLOAD,) = COSTS.upload_demands(EXPERT_BYTES, is_pinned=True)
LAUNCH = Demand("link copy", 0.2)
GPU_US, CPU_US, UPLOAD_US = (COSTS.pass_us(demands, 1) for demands in ([ON_GPU], [ONE_ON_CPU], [ONE_UPLOAD, LAUNCH]))
READ_US = COSTS.pass_us([Demand("cpu experts matvec", 0, EXPERT_BYTES / COSTS.machine.cpu.read_gb_per_s / 1e3)], 1)


def mean_us(chosen, cpu_share, hit_rate):
    on_cpu = ONE_ON_CPU._replace(compute_us=chosen * ONE_ON_CPU.compute_us)
    misses = SharedMisses((ON_GPU,), (on_cpu,), chosen, EXPERT_BYTES, LAUNCH.launches, cpu_share, True, tokens=1)
    return COSTS.pass_us(misses.demands(COSTS, hit_rate), 1)


def test_misses_that_divide_evenly_take_the_longer_sides_time_and_uploads_delay_the_cpu():
    assert mean_us(8, 0.75, hit_rate=0) == pytest.approx(6 * CPU_US + 2 * READ_US)
    assert mean_us(8, 0.25, hit_rate=0) == pytest.approx(GPU_US + 6 * UPLOAD_US)


def test_a_lone_miss_goes_to_each_side_in_turn_and_nothing_overlaps():
    missed_us = 0.7 * CPU_US + 0.3 * (GPU_US + UPLOAD_US)
    assert mean_us(1, 0.7, hit_rate=0.4) == pytest.approx(0.4 * GPU_US + 0.6 * missed_us)
