"""Thinning a sweep for `make test`. `make test-full` and plain `pytest` run all of it."""

import pytest


def slow(*values):
    """One set of parameters that `make test` leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_except(values, *kept):
    """The values of one parameter, of which `make test` runs those in `kept`."""
    assert all(value in values for value in kept)
    return [value if value in kept else slow(value) for value in values]
