import pytest

from ..support import quick_bench


@pytest.fixture
def results(stand_in):
    return quick_bench(placements=["cpu", "-ngl 3", "cuda:77"], depth=[0, 16])
