"""What is refused before training, and the other ways in which a Trainer is made, used and stopped."""

import os
import re
import signal
import sys

import lightning as L
import pytest
from lightning.pytorch import callbacks, strategies
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

import dualplane as dp
from tests.integrations.lightning import script
from tests.integrations.support import Start, assert_same_bits, point
from tests.support.torchrun import Job, without_optional_packages

pytestmark = [pytest.mark.long, pytest.mark.timeout(240)]

QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)

# Its first start dies in step 6.
OLD_PACKAGE = """
import os, sys
import pytorch_lightning as pl, torch, dualplane as dp

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))
    def training_step(self, batch):
        if self.global_step == 5 and self.trainer.is_mortal:
            os._exit(9)
        print("step", self.global_step, "of", os.path.basename(self.trainer.default_root_dir))
        self.log("loss", loss := self.net(batch).square().mean(), on_epoch=True)
        return loss
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

class Subclass(pl.Trainer):
    pass

def fit(name):
    pl.seed_everything(0)
    trainer = Subclass(accelerator="cpu", max_epochs=2, log_every_n_steps=1, default_root_dir=name)
    trainer.is_mortal = name == "ours" and not os.path.exists("commits")
    if name == "ours":
        dp.make_elastic(trainer, checkpoints=dp.Checkpoints("commits"))
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(8, 4), 2, shuffle=True))
    return [one.tolist() for one in trainer.model.parameters()], open(trainer.log_dir + "/metrics.csv").read()

assert fit("ours") == fit("stock")
assert "lightning" not in sys.modules
"""


class Interrupting(L.Callback):
    def __init__(self, step, how):
        self.step = step
        self.how = how

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step and self.how == "SIGTERM":
            os.kill(os.getpid(), signal.SIGTERM)
        elif trainer.global_step == self.step and trainer.is_global_zero:
            raise ZeroDivisionError


class Replacing(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.strategy.setup_optimizers(trainer)


def fit_in_stages(folder, *, is_elastic):
    L.seed_everything(0)
    module = script.Classifier()
    module.lr = 0.1
    loader = DataLoader(script.Points(), 2, shuffle=True)
    trainer = script.make_trainer(folder, max_epochs=1, logger=False, enable_checkpointing=False)
    if is_elastic:
        dp.make_elastic(trainer)
    Tuner(trainer).lr_find(module, loader, num_training=2, update_attr=False)
    trainer.fit(module, loader)
    point("between")
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, loader)
    return script.weights_of(module)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"strategy": "ddp_spawn", "devices": 2}, 'Use strategy="ddp"'),
        ({"strategy": strategies.DDPStrategy(ddp_comm_state=object())}, "hook that has no state"),
        ({"callbacks": [callbacks.StochasticWeightAveraging(0.1)]}, "Use WeightAveraging"),
        ({"callbacks": [callbacks.BatchSizeFinder()]}, "Set the size that it has found"),
        ({"callbacks": [callbacks.LearningRateFinder()]}, "Set the rate that it has found"),
    ],
)
def test_a_set_up_that_it_cannot_restore_is_refused(options, remedy):
    with pytest.raises(ValueError, match=remedy):
        dp.make_elastic(L.Trainer(accelerator="cpu", **QUIET, **options))


@pytest.mark.parametrize("name", ["DeepSpeedStrategy", "FSDPStrategy", "XLAStrategy"])
def test_a_strategy_that_it_cannot_restore_is_refused(name):
    trainer = L.Trainer(accelerator="cpu", **QUIET)
    trainer.strategy.__class__ = getattr(strategies, name)  # None of them can be made on a CPU.
    with pytest.raises(ValueError, match="ModelParallelStrategy"):
        dp.make_elastic(trainer)


def test_a_step_that_fetches_may_not_accumulate(launcher, tmp_path):
    outcome = launcher.run(script.train, tmp_path, [Start(1)], may_fail=True, elastic={}, cls=script.Fetching)
    assert "Have training_step take a batch" in outcome.errors[0] and not outcome.notes


def test_an_optimizer_that_is_replaced_is_refused_at_that_commit(launcher, tmp_path):
    outcome = launcher.run(script.train, tmp_path, [Start(2)], may_fail=True, elastic={}, callbacks=[Replacing()])
    assert len(outcome.errors) == 2 and all("in configure_optimizers" in error for error in outcome.errors)


@pytest.mark.parametrize(("size", "how"), [(1, "SIGTERM"), (2, "an error")])
def test_a_run_that_was_interrupted_goes_on(launcher, tmp_path, size, how):
    stock = launcher.run(script.train, tmp_path / "stock", [Start(size)])
    options = {"elastic": {"checkpoints": True}, "may_fail": True}
    first = launcher.run(script.train, tmp_path / "ours", [Start(size)], callbacks=[Interrupting(4, how)], **options)
    assert len(first.errors) == size
    ours = launcher.run(script.train, tmp_path / "ours", [Start(size)], **options)
    assert_same_bits(ours.results[0]["weights"], stock.results[0]["weights"])
    assert ours.notes == stock.notes


def test_a_tuner_and_a_second_fit_are_as_in_a_stock_run(launcher, tmp_path):
    stock = launcher.run(fit_in_stages, tmp_path / "stock", [Start(1)], is_elastic=False)
    starts = [Start(1, "substep 5"), Start(1, "between"), Start(1, "substep 15"), Start(1)]
    ours = launcher.run(fit_in_stages, tmp_path / "ours", starts, is_elastic=True)
    assert_same_bits(ours.results, stock.results)
    assert [entry[1] for entry in ours.notes if entry[1] > 3] == list(range(4, 23))


def test_it_takes_a_subclass_from_pytorch_lightning_and_imports_no_other_package(tmp_path):
    for expected in (9, 0):
        with Job([sys.executable, "-c", OLD_PACKAGE], cwd=tmp_path, env=without_optional_packages()) as job:
            code, output = job.wait(100)
        assert code == expected, output
    assert [int(step) for step in re.findall(r"step (\d) of ours", output)] == [5, 6, 7]
