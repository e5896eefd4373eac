"""Real failures of the operating system, for the tests of what is said about them."""

from contextlib import contextmanager

import pytest


@contextmanager
def small_disk(size):
    """A write past `size` bytes of any file fails, as on a full disk but with EFBIG."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
