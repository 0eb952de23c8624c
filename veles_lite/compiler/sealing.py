"""Stretches of a graph whose nodes fuse only with each other, and do so even where fusion is off.

An optimizer's step is one, so that it updates in place and merges into few launches. See also product_updates.py.
"""

from contextlib import AbstractContextManager

from veles_lite.ops.graph import Scope, current_scope, scoped

LEAST_MOMENT = 1e-30
"""An optimizer stores a smaller moment as zero. Those of a dead unit would fade into denormals, which many CPUs compute
a hundred times slower."""


class _SealedScope(Scope):
    pass


def sealed() -> AbstractContextManager[None]:
    """The nodes that are made meanwhile form one sealed stretch."""
    return scoped(_SealedScope(**vars(current_scope())))


def is_sealed(scope: Scope) -> bool:
    return isinstance(scope, _SealedScope)


def is_seal_between(one: Scope, other: Scope) -> bool:
    return one is not other and (is_sealed(one) or is_sealed(other))
