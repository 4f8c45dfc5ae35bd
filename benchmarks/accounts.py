"""Charges each moment to the innermost account. A difference of two runs would drown in noise."""

import functools
import time
from collections import defaultdict

SPENT = defaultdict(float)
_OPEN = ["other"]


def charged(account, work, clock=time.perf_counter):
    @functools.wraps(work)
    def timed(*args, **kwargs):
        _OPEN.append(account)
        started = clock()
        result = work(*args, **kwargs)
        taken = clock() - started
        SPENT[_OPEN.pop()] += taken
        SPENT[_OPEN[-1]] -= taken
        return result

    return timed
