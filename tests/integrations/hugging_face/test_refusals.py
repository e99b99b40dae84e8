"""What a restart could not restore is refused before the first step, and an exception loses nothing."""

from types import SimpleNamespace

import pytest
from transformers import Trainer, TrainerCallback

import dualplane as dp
from tests.integrations.hugging_face import script
from tests.integrations.support import Start, assert_same_bits

pytestmark = [pytest.mark.long, pytest.mark.timeout(240)]


class WithDeepSpeed(Trainer):
    """As the Trainer marks itself where that package is installed."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.is_deepspeed_enabled = True


class WithFSDP1(Trainer):
    """Accelerate does not make that plugin without a GPU."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.is_fsdp_enabled = True
        self.accelerator.state.fsdp_plugin = SimpleNamespace(fsdp_version=1)


class OwnLoop(Trainer):
    def _inner_training_loop(self, **_):
        self.callback_handler.on_train_begin(self.args, self.state, self.control)
        self.callback_handler.on_step_begin(self.args, self.state, self.control)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cls": WithDeepSpeed}, "since DeepSpeed keeps its optimizer's shards to itself. Use FSDP2"),
        ({"cls": WithFSDP1}, "since FSDP1 flattens the parameters"),
        ({"auto_find_batch_size": True}, "since auto_find_batch_size may find another batch size"),
        ({"cls": OwnLoop}, "which has a training loop of its own"),
    ],
    ids=["DeepSpeed", "FSDP1", "auto_find_batch_size", "a loop of its own"],
)
def test_a_set_up_is_refused_on_every_rank(launcher, tmp_path, options, message):
    outcome = launcher.run(script.fine_tune, tmp_path, [Start(2)], may_fail=True, elastic={}, **options)
    assert len(outcome.errors) == 2 and all(message in error for error in outcome.errors), outcome.errors
    assert outcome.notes == []


def misuse(folder):
    trainer = script.make_trainer(folder, max_steps=1)
    for options, message in (({"checkpoints": 5}, "must be a dp.Checkpoints"), ({"commit_every": 0}, "1 or more")):
        with pytest.raises(ValueError, match=message):
            dp.make_elastic(trainer, **options)
    dp.make_elastic(trainer, checkpoints="memory://commits")
    with pytest.raises(ValueError, match="has been given this trainer before"):
        dp.make_elastic(trainer)
    trainer.train()
    with pytest.raises(ValueError, match="has finished its run"):
        trainer.train()
    return trainer.evaluate()["eval_loss"]


def test_misuse_is_explained(launcher, tmp_path):
    assert launcher.run(misuse, tmp_path, [Start(1)]).results[0] > 0


class Failing(TrainerCallback):
    steps = [3]  # noqa: RUF012 - outside the callback's state, so that it fails once

    def on_substep_end(self, args, state, control, **_):
        if state.global_step in self.steps:
            self.steps.clear()
            raise OSError("the disk is away")


def retry(folder):
    def attempt():
        trainer = script.make_trainer(folder, callbacks=[Failing()])
        dp.make_elastic(trainer, checkpoints=dp.Checkpoints(folder / "commits")).train()
        return trainer.model.state_dict()

    with pytest.raises(OSError, match="the disk is away"):
        attempt()
    return attempt()


def test_a_process_that_catches_an_exception_can_go_on_from_the_last_step(launcher, tmp_path):
    stock = launcher.run(script.fine_tune, tmp_path / "stock", [Start(2)])
    ours = launcher.run(retry, tmp_path / "ours", [Start(2)])
    assert_same_bits(ours.results[0], stock.results[0]["weights"]["model"])
    assert ours.notes == stock.notes


def sweep(folder):
    weights = []
    for rate in (0.01, 0.02):
        trainer = script.make_trainer(folder, learning_rate=rate, max_steps=int(rate * 200))
        if folder.name == "ours":
            dp.make_elastic(trainer)
        trainer.train()
        weights.append(trainer.model.state_dict())
    return weights


def test_each_trainer_of_a_sweep_goes_on_from_its_own_commit(launcher, tmp_path):
    stock = launcher.run(sweep, tmp_path / "stock", [Start(2)])
    ours = launcher.run(sweep, tmp_path / "ours", [Start(2, "substep 4"), Start(2)])
    assert_same_bits(ours.results[0], stock.results[0])
    assert ours.notes == stock.notes
