"""Training with other packages, with a resume and a rollback at every step."""

import pytest
import torch
from torch import nn

import dualplane as dp
from tests.elastic.exactness import assert_exact, mlp, trainer

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")]


def timm_optimizer(name):
    optim = pytest.importorskip("timm.optim")
    model = mlp()
    return trainer(model, optim.create_optimizer_v2(model, name, lr=0.02, weight_decay=0.01))


def timm_recipe():
    timm = pytest.importorskip("timm")
    schedulers = pytest.importorskip("timm.scheduler")
    options = {"img_size": 8, "patch_size": 4, "embed_dim": 8, "depth": 2, "num_heads": 2, "drop_path_rate": 0.3}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=2, **options)
    optimizer = pytest.importorskip("timm.optim").create_optimizer_v2(
        model, "adamw", lr=0.01, weight_decay=0.1, layer_decay=0.7
    )
    scheduler = schedulers.CosineLRScheduler(optimizer, 6, warmup_t=2, noise_range_t=3)
    average = timm.utils.ModelEmaV3(model, decay=0.9)

    def update(number):
        scheduler.step(number + 1)
        average.update(model, step=number + 2)
        return average.state_dict()

    return trainer(model, optimizer, update, batch=(4, 3, 8, 8), scheduler=scheduler, average=average)


def metrics():
    torchmetrics = pytest.importorskip("torchmetrics")
    model = mlp()
    model[0].total = torchmetrics.SumMetric()
    classes = torchmetrics.classification
    several = torchmetrics.MetricCollection([classes.BinaryAccuracy(), classes.BinaryF1Score(), classes.BinaryAUROC()])
    best = torchmetrics.wrappers.MinMaxMetric(torchmetrics.MeanSquaredError())
    running = torchmetrics.aggregation.RunningMean(window=2)

    def update(number):
        scores, labels = torch.rand(8), torch.arange(8) % 2
        model[0].total.update(scores)
        several.update(scores, labels)
        best.update(scores, labels)
        seen = [running(scores.mean()), running.compute(), model[0].total.compute(), several.compute(), best.compute()]
        if number == 3:
            several.reset()
        return seen

    items = {"several": dp.PerRank(several), "best": dp.PerRank(best), "running": running}
    return trainer(model, torch.optim.SGD(model.parameters(), lr=0.1), update, **items)


def adapters(make_config):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(mlp(), make_config(peft))
    return trainer(model, torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], lr=0.05))


def adalora():
    peft = pytest.importorskip("peft")
    config = peft.AdaLoraConfig(target_modules=["0", "4"], init_r=4, target_r=2, tinit=1, tfinal=1, total_step=8)
    model = peft.get_peft_model(mlp(), config)
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], lr=0.05)
    allocator = model.base_model.rankallocator
    importance = [allocator.ipt, allocator.exp_avg_ipt, allocator.exp_avg_unc]
    return trainer(model, optimizer, model.base_model.update_and_allocate, importance=importance)


def low_bit(name):
    optim = pytest.importorskip("torchao.optim")
    model = nn.Sequential(nn.Linear(4, 1024), nn.Linear(1024, 2))
    return trainer(model, getattr(optim, name)(model.parameters(), lr=0.01))


def torchao_qat():
    quantization = pytest.importorskip("torchao.quantization")
    from torchao.quantization import qat

    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
    weights = qat.IntxFakeQuantizeConfig(torch.int8, "per_channel", is_dynamic=False)
    quantization.quantize_(model, qat.QATConfig(weight_config=weights, step="prepare"))
    return trainer(model, torch.optim.Adam(model.parameters(), lr=0.05))


def schedule_free(make):
    schedulefree = pytest.importorskip("schedulefree")
    model = mlp()
    optimizer = make(schedulefree, model.parameters())
    optimizer.train()

    def evaluate(number):
        if number % 2:
            optimizer.eval()  # So the commit holds the averaged weights.

    items, step = trainer(model, optimizer, evaluate)
    return items, lambda number: [optimizer.train(), step(number)]


TIMM = ("lookahead_adam", "adan", "madgrad", "lamb", "adafactor", "novograd", "adopt", "mars", "kron", "lion")


def lightning_module():
    class Annealed(pytest.importorskip("lightning").LightningModule):
        def __init__(self, noise=1.0, act=torch.tanh):
            super().__init__()
            self.save_hyperparameters()
            self.net = mlp()

        def forward(self, inputs):
            self.hparams.noise /= 2
            return self.hparams.act(self.net(inputs)) + self.hparams.noise

    model = Annealed()
    return trainer(model, torch.optim.Adam(model.parameters()))


SETUPS = {
    **{f"timm {name}": lambda name=name: timm_optimizer(name) for name in TIMM},
    "timm recipe": timm_recipe,
    "torchmetrics": metrics,
    "lightning": lightning_module,
    "peft lora": lambda: adapters(lambda peft: peft.LoraConfig(target_modules=["0"], modules_to_save=["4"], r=2)),
    "peft dora": lambda: adapters(lambda peft: peft.LoraConfig(target_modules=["0", "4"], use_dora=True, r=2)),
    "peft adalora": adalora,
    **{f"torchao {name}": lambda name=name: low_bit(name) for name in ("AdamW8bit", "AdamW4bit", "AdamWFp8")},
    "torchao qat": torchao_qat,
    "schedulefree adamw": lambda: schedule_free(lambda free, own: free.AdamWScheduleFree(own, 0.05, warmup_steps=2)),
    "schedulefree sgd": lambda: schedule_free(lambda free, own: free.SGDScheduleFree(own, 0.05)),
    "schedulefree wrapper": lambda: schedule_free(
        lambda free, own: free.ScheduleFreeWrapper(torch.optim.SGD(own, 0.05, 0.5))
    ),
}


@pytest.mark.parametrize("name", SETUPS)
def test_a_resume_or_a_rollback_at_any_step_changes_no_bit(tmp_path, name):
    with dp.CommContext(device="cpu") as ctx, torch.compiler.set_stance("force_eager"):
        assert_exact(ctx, SETUPS[name], tmp_path)


def _add_up(old, rank, world_size):
    return {**old[0], "sum_value": sum(one["sum_value"] for one in old) * (rank == 0)}


def _add(ctx, directory, amount):
    metric = pytest.importorskip("torchmetrics").SumMetric(sync_on_compute=False)
    state = dp.State(ctx, {"metric": dp.PerRank(metric, _add_up)}, checkpoints=dp.Checkpoints(directory))
    state.sync()
    metric.update(amount + ctx.rank)
    state.save()
    return metric.compute().item()


def test_a_metric_comes_back_whole_and_can_be_added_up_at_a_resize(tmp_path):
    pytest.importorskip("torchmetrics")
    found = [dp.testing.spawn(_add, size, tmp_path, amount, device="cpu") for size, amount in ((2, 3), (2, 4), (1, 1))]
    assert found == [[3, 4], [7, 9], [17]]
