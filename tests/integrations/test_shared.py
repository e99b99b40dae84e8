"""The parts that both trainers use, which need neither package."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dualplane as dp
from dualplane.integrations.layout import BatchLayout, keep_global_batch
from dualplane.integrations.logs import LogMarks
from dualplane.integrations.run import track

SIZES = st.integers(1, 12)


@given(st.builds(BatchLayout, SIZES, SIZES, SIZES), SIZES)
def test_a_resize_keeps_the_global_batch_with_no_larger_a_micro_batch(before, ranks):
    asked = before._replace(ranks=ranks)
    if before.samples % ranks:
        with pytest.raises(dp.StateError, match=f"a number of ranks that divides {before.samples}"):
            keep_global_batch(asked, before, before.samples, "")
    else:
        layout = keep_global_batch(asked, before, before.samples, "")
        assert (layout.ranks, layout.samples) == (ranks, before.samples)
        assert layout.batch_size <= before.batch_size


def test_a_script_may_cut_the_same_global_batch_otherwise():
    assert keep_global_batch(BatchLayout(2, 1, 6), BatchLayout(2, 6, 1), 12, "") == (2, 1, 6)


def test_marks_outlive_a_restart_but_not_a_fresh_start(tmp_path):
    with dp.CommContext() as ctx:
        first = LogMarks(ctx, tmp_path, is_fresh=True)
        first.note("a log with a long name", 4, 0)
        first.note("file", 4, 1)
        first.forget("a log with a long name")
        assert not first.has("file", 4, 1)
        second = LogMarks(ctx, tmp_path, is_fresh=False)
        assert [second.has("file", *key) for key in ((3, 2), (4, 1), (4, 2), (5, 0))] == [True, True, False, False]
        assert not second.has("a log with a long name", 1, 0)
        LogMarks(ctx, tmp_path, is_fresh=True)
        assert not LogMarks(ctx, tmp_path, is_fresh=False).has("file", 1, 0)


class Counting:
    def __init__(self):
        self.steps = 0
        self.bar = 0


def test_every_commit_holds_a_callback_s_changed_attributes():
    callback = Counting()
    with dp.CommContext() as ctx:
        state = dp.State(ctx, {"callbacks": track([callback], torch.nn.Identity(), lambda _: ["bar"])})
        state.sync()
        for steps in (0, 0, 1, 2, 3, 4, [5], [6], 7, 8, 9, 0, 0, 1):
            callback.steps = steps
            state.commit()
            if steps in (4, [6], 9, 0):
                callback.steps = callback.bar = -1
                state.rollback()
                assert (callback.steps, callback.bar) == (steps, -1)


def test_only_a_trainer_is_taken():
    with pytest.raises(ValueError, match=r"takes a transformers\.Trainer or a lightning\.Trainer"):
        dp.make_elastic(torch.nn.Linear(1, 1))


@pytest.mark.long
def test_neither_package_is_imported_ahead():
    code = "import sys, dualplane as dp; dp.make_elastic; assert not {'transformers', 'lightning'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=100)
