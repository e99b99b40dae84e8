"""A step's `weight` and `ends_step` are those of its own batch, through kills and resizes."""

import lightning as L
import pytest
import torch

import dualplane as dp
from tests.integrations.lightning import script
from tests.integrations.support import Start, note, point

pytestmark = [pytest.mark.long, pytest.mark.timeout(240)]

SAMPLES = [float(number) for number in range(1, 18)]
BATCHES = [SAMPLES[:8], SAMPLES[8:16], SAMPLES[16:]]  # On several ranks, the last has stand-ins.


class Mean(L.LightningModule):
    """Its gradient is the mean of a global batch."""

    def __init__(self, training, validation, is_manual):
        super().__init__()
        self.value = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.loaders = training, validation
        self.automatic_optimization = not is_manual

    def training_step(self, batch, batch_idx):
        point(f"batch {batch_idx} of {self.current_epoch}")
        loader = self.loaders[0]
        assert loader.epoch == self.global_step // len(BATCHES)
        loss = self.value * batch.mean() * loader.weight
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        if loader.ends_step:
            self.optimizers().step()
            self.optimizers().zero_grad()
        return None

    def on_before_optimizer_step(self, optimizer):
        note("gradient", self.value.grad.item())

    def validation_step(self, batch):
        self.log("means", batch.mean() * self.loaders[1].weight, reduce_fx="sum", batch_size=1)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            note("means", self.all_gather(self.trainer.callback_metrics["means"]).mean().item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


def fit(folder, kind, *, is_manual=False, max_batch_size=None, is_combined=False, **arguments):
    def make(**options):
        if kind == "stream":
            return dp.ElasticStream(ctx, [SAMPLES], global_batch_size=8, **options)
        return dp.ElasticLoader(ctx, SAMPLES, global_batch_size=8, shuffle=False, **options)

    ctx = dp.CommContext()
    training, validation = make(max_batch_size=max_batch_size), make()
    module = Mean(training, validation, is_manual)
    trainer = script.make_trainer(
        folder, accumulate_grad_batches=1, logger=False, enable_checkpointing=False, **arguments
    )
    dp.make_elastic(trainer).fit(module, [training, SAMPLES] if is_combined else training, validation)
    trainer.validate(module, validation, verbose=False)
    return module.value.item()


@pytest.mark.parametrize(
    ("kind", "starts", "options"),
    [
        ("stream", [Start(2, "begin 2"), Start(3, "validation 3"), Start(1, "begin 5"), Start(2)], {}),
        ("loader", [Start(2, "begin 2"), Start(3, "validation 3"), Start(2)], {}),
        ("stream", [Start(1, "batch 6 of 0"), Start(2)], {"is_manual": True, "max_batch_size": 2}),
    ],
    ids=["ElasticStream", "ElasticLoader", "micro-batches"],
)
def test_each_gradient_is_the_mean_of_its_global_batch(launcher, tmp_path, kind, starts, options):
    outcome = launcher.run(fit, tmp_path, starts, kind=kind, **options)
    means = [sum(batch) / len(batch) for batch in BATCHES]
    assert [value for name, value, *_ in outcome.notes if name == "gradient"] == pytest.approx(2 * means)
    assert [value for name, value, *_ in outcome.notes if name == "means"] == pytest.approx(3 * [sum(means)])
    assert outcome.results == pytest.approx([-2 * sum(means)] * starts[-1].world_size)


def test_an_epoch_may_end_between_a_step_s_micro_batches(launcher, tmp_path):
    options = {"is_manual": True, "max_batch_size": 2, "limit_train_batches": 3, "max_epochs": 3}
    outcome = launcher.run(fit, tmp_path, [Start(1, "batch 0 of 1"), Start(1)], kind="stream", **options)
    assert outcome.results == pytest.approx([-sum(sum(batch) / len(batch) for batch in BATCHES)])


@pytest.mark.parametrize(
    ("options", "remedy"),
    [({"max_batch_size": 2}, "ends_step is true"), ({"is_combined": True}, "one training loader")],
)
def test_a_set_up_with_wrong_weights_is_refused(launcher, tmp_path, options, remedy):
    outcome = launcher.run(fit, tmp_path, [Start(1)], may_fail=True, kind="stream", **options)
    assert remedy in outcome.errors[0] and not outcome.notes
