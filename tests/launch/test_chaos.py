"""A short run of the chaos benchmark."""

import pytest

from benchmarks import chaos

pytestmark = pytest.mark.long


def test_a_disturbed_job_ends_with_the_same_bits():
    outcome = chaos.run(faults=9, ranks=2, seed=0, timeout=1.5)
    assert outcome.disturbed == outcome.undisturbed
    assert outcome.starts > 7
    assert {kind for kind, _ in outcome.landed} == set(chaos.KINDS)
    assert outcome.most_redone <= 1
