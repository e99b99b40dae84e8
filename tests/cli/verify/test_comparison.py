"""The comparison of two runs, on made-up commits."""

import pytest

from dualplane.cli.verify.comparison import RunComparison
from dualplane.cli.verify.local_job import CommitFingerprints, ValueLocation


def commits(steps, state=0, **generators):
    """A run whose one item has these values. Each keyword gives a global generator's."""
    return [
        CommitFingerprints(
            ("0", state),
            number,
            {ValueLocation("step", "", 0): step}
            | {ValueLocation("_random", key, 0): one[number] for key, one in generators.items()},
        )
        for number, step in enumerate(steps)
    ]


@pytest.mark.parametrize(
    ("reference", "run", "expected"),
    [
        (commits("abbc"), commits("aabcc"), None),
        (commits("abc", python="xxx"), commits("abc", python="yyz"), None),
        (commits("abc", numpy="xxy"), commits("abc", numpy="zzw"), "commit 0:\n  numpy's global random generator"),
        (commits("abc"), commits("abd"), "commit 2:\n  item 'step', on rank 0: d instead of c"),
        (commits("abcd"), commits("abbcb"), "commit 2:\n  item 'step', on rank 0: b instead of c"),
        (commits("abcd"), commits("abbcx"), "commit 3:\n  item 'step', on rank 0: x instead of d"),
        (commits("abc"), commits("ab"), "ended before commit 2"),
        (commits("abc"), commits("abcd"), "went on to commit 3"),
        (commits("abc"), commits("a" + "b" * 200), "b instead of c"),
        (commits("abc"), commits("a") + commits("a", state=1), "State(step) began anew"),
        (commits("a") + commits("ab", state=1), commits("a") + commits("ac", state=1), "1 of State(step), State 2"),
    ],
    ids=[
        "repeats",
        "idle",
        "unseeded",
        "value",
        "from-the-top",
        "after-a-repeat",
        "short",
        "long",
        "stuck",
        "afresh",
        "two-states",
    ],
)
def test_the_first_difference_is_found(reference, run, expected):
    comparison = RunComparison(reference, has_ended=True)
    difference = next(filter(None, map(comparison.take, run)), None) or comparison.end()
    assert difference is None if expected is None else expected in difference.text


def test_each_commit_of_the_reference_is_resumed_from_even_if_nothing_changes():
    comparison = RunComparison(commits("aaab"), has_ended=False)
    for commit in commits("aaab"):
        assert not comparison.is_complete and comparison.take(commit) is None and comparison.has_advanced
    assert comparison.is_complete


def test_a_run_that_starts_from_a_repeated_save_completes():
    comparison = RunComparison(commits("ab"), has_ended=False)
    assert [comparison.take(commit) for commit in commits("_ab")[1:]] == [None, None]
    assert comparison.is_complete
