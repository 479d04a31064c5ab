"""Calls inside `declop.record`, which must change nothing that a caller can see."""

import declop

from ..uses import inside, use


@use(around_compiled=True)
def recorded(fn, randomness):
    return inside(declop.record, fn)
