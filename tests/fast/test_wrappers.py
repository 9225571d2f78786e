"""fast_model in the loops and under the wrappers that people use."""

import copy
import pickle

import datasets
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from ranks import on_ranks
from support import (
    contents,
    gradients,
    missing,
    rows_through,
    tiny_model,
    toy_collator,
    toy_rows,
    toy_trainer,
    training_arguments,
    weights,
)
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import Trainer
from twins import (
    ROWS,
    assert_same_step,
    needs_transformers_5,
    padded,
    positions_computed,
    tokens,
    twins,
)

from mlm_collator import fast_model, pack_dataset

PACKED = pack_dataset(datasets.Dataset.from_list(ROWS), 64)


def with_lora(model, **settings):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=2, target_modules=["query", "value"], init_lora_weights=False, **settings
    )
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("settings", [{}, {"modules_to_save": ["decoder"]}])
@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_lora_on_roberta_padded_and_packed(order, settings):
    ordinary, base = (tiny_model("roberta", initializer_range=0.3) for _ in range(2))
    fast = (
        with_lora(fast_model(base), **settings)
        if order == "before"
        else fast_model(with_lora(base, **settings))
    )
    for batch in (padded(PACKED[:]), padded()):
        assert_same_step(fast, with_lora(copy.deepcopy(ordinary), **settings), batch, padded())
        assert fast(**batch).logits is None
    assert needs_transformers_5.args[0] or positions_computed(fast, batch) == tokens(batch)


@pytest.mark.parametrize("fast", [True, False])
def test_mlm_trainer_gives_lora_on_packed_rows_the_unpacked_loss(tmp_path, fast):
    model = with_lora(tiny_model("roberta", initializer_range=0.3))
    metrics = toy_trainer(tmp_path, model, extra={"fast_model": fast}).evaluate(PACKED)
    assert metrics["eval_loss"] == pytest.approx(model(**padded()).loss.item(), abs=1e-5)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(family, reentrant):
    fast, ordinary = twins(family)
    fast.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(fast, ordinary, padded())
    assert needs_transformers_5.args[0] or positions_computed(fast, padded()) == tokens(padded())


@pytest.mark.parametrize("family", ["bert", "esm", "modernbert"])
@pytest.mark.parametrize("how", ["autocast", "weights"])
def test_bfloat16(family, how):
    fast, ordinary = twins(family)
    if how == "weights":
        fast, ordinary = fast.bfloat16(), ordinary.bfloat16()
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
        losses = [model(**padded()).loss.float() for model in (fast, ordinary)]
        assert fast(**padded()).logits is None
    torch.stack(losses).sum().backward()
    ours, theirs = (model.get_input_embeddings().weight.grad.float() for model in (fast, ordinary))
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=0.01)
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


@pytest.mark.parametrize("order", ["before", "after"])
def test_accelerates_mixed_precision_goes_on_and_comes_off(request, order):
    AcceleratorState._reset_state(reset_partial_state=True)
    request.addfinalizer(lambda: AcceleratorState._reset_state(reset_partial_state=True))
    accelerator, model = Accelerator(cpu=True, mixed_precision="bf16"), tiny_model()
    model = (
        accelerator.prepare(fast_model(model))
        if order == "before"
        else fast_model(accelerator.prepare(model))
    )
    expected = tiny_model()(**padded()).loss.item()
    for each in (model, accelerator.unwrap_model(copy.deepcopy(model), keep_fp32_wrapper=False)):
        assert each(**padded()).loss.item() == pytest.approx(expected, rel=0.01)
    assert model(**padded()).logits is None


@needs_transformers_5
@pytest.mark.parametrize("family", ["bert", "modernbert"])
@pytest.mark.slow
def test_compiled_the_model_is_one_graph_and_the_loss_another_that_other_lengths_reuse(family):
    torch._dynamo.reset()
    fast, ordinary = twins(family)
    backend = CompileCounterWithBackend("aot_eager")
    compiled, frames = torch.compile(fast, backend=backend), []
    for seed in range(12):
        batch = padded(toy_rows(8, 3, 60, seed), max_length=64, padding="max_length")
        assert_same_step(compiled, ordinary, batch)
        frames.append(backend.frame_count)
    if torch.__version__ < "2.7":
        pytest.skip("the steps agree, but torch 2.6 splits the graph")
    assert frames[0] == 2
    assert frames[-1] <= 4 + 2


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fast_and_has_weights_of_its_own(clone):
    fast, ordinary = twins()
    fast(**padded())
    twin = clone(fast)
    for weight in fast.parameters():
        weight.data.zero_()
    assert_same_step(twin, ordinary, padded())
    assert twin(**padded()).logits is None


def test_it_is_the_same_object_and_saves_the_same_files(tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path / "before")
    assert fast_model(fast_model(model)) is model
    model(**padded())
    model.save_pretrained(tmp_path / "after")
    assert contents(tmp_path / "after") == contents(tmp_path / "before")


def test_a_replica_takes_the_ordinary_path_with_its_own_weights():
    fast, _ = twins()
    replica = fast._replicate_for_data_parallel()
    replica._modules = tiny_model()._modules
    torch.testing.assert_close(replica(**padded()).logits, tiny_model()(**padded()).logits)
    with pytest.raises(ValueError, match="Under DataParallel"):
        replica(**padded(PACKED[:]))


def test_replicas_say_once_that_they_have_no_speed_ups(caplog):
    fast, _ = twins()
    for _ in range(3):
        fast._replicate_for_data_parallel()(**padded())
    (line,) = (record.message for record in caplog.records if record.name == "mlm_collator")
    assert "DataParallel" in line
    assert "accelerate launch" in line


def stock_trainer(model, rows, folder):
    settings = {
        "max_steps": 3,
        "per_device_train_batch_size": 6,
        "optim": "sgd",
        "learning_rate": 0.1,
    }
    Trainer(model, training_arguments(folder, **settings), toy_collator().fixed(), rows).train()


def plain_loop(model, rows, folder):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in list(DataLoader(rows, 6, collate_fn=toy_collator().fixed())) * 3:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def lightning_loop(model, rows, folder):
    try:
        import lightning
    except ImportError:
        missing("needs Lightning")

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss

        def validation_step(self, batch):
            assert self.model(**batch).logits is not None

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    module, loader = Module(), DataLoader(rows, 6, collate_fn=toy_collator().fixed())
    module.model = model
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(accelerator="cpu", max_steps=3, default_root_dir=folder, **quiet).fit(
        module, loader, loader
    )


@pytest.mark.parametrize("loop", [stock_trainer, plain_loop, lightning_loop])
@pytest.mark.filterwarnings("error:These position_ids")
def test_any_loop_learns_from_padded_or_packed_rows_what_it_ordinarily_learns(loop, tmp_path):
    ordinary = twins()[1]
    loop(ordinary, ROWS, tmp_path)
    for rows in (ROWS, PACKED):
        fast = twins()[0]
        with rows_through(fast.get_output_embeddings()) as logits:
            loop(fast, rows, tmp_path)
        assert logits.count(0) >= 3
        torch.testing.assert_close(weights(fast), weights(ordinary), atol=1e-5, rtol=1e-4)


@pytest.mark.slow
def test_ddp_with_a_rank_that_has_no_padding_and_then_no_target():
    assert on_ranks(2, compare_gradients_under_ddp) == [3, 3]


def compare_gradients_under_ddp():
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    models = [DistributedDataParallel(model) for model in twins()]
    rows, rates = toy_rows(4, 20, 20) if rank else toy_rows(4), (0.15, 0.15 * rank, 0.15)
    for rate in rates:
        batch = padded(rows, mlm_probability=rate)
        torch.testing.assert_close(*(gradients(each, each(**batch).loss) for each in models))
    return len(rates)
