"""A quick slice of what `parsers.py` does at length."""

import pytest
from parsers import PARSERS, is_accepted


@pytest.mark.parametrize("name", PARSERS)
def test_mutated_text_is_compiled_or_refused(name):
    outcomes = [is_accepted(name, seed) for seed in range(6 if name == "llvm" else 12)]
    assert not all(outcomes)
