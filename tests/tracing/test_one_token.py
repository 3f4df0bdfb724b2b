import pytest

import workbench as wb
from workbench.common.shipped import EXAMPLES


def test_the_token_that_is_drawn_is_never_the_captures_first():
    trace = wb.Trace.load(EXAMPLES / "trace-replay")
    _, *later = trace.ranges.query("name == 'token'").sort_values("start_us")["duration_us"]
    (drawn,) = trace.one_token().query("name == 'token'")["duration_us"]
    assert len(later) == 2 and drawn == pytest.approx(min(later))
