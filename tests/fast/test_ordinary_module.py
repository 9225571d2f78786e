"""A fast model, and one that MLMTrainer has trained, go wherever a plain model goes."""

import copy
import inspect
import pickle

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from support import missing, rows_through, tiny_model, toy_rows, toy_trainer
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import BertForMaskedLM, TrainerCallback
from twins import needs_transformers_5, padded, savings_of

from mlm_collator import fast_model

pytestmark = pytest.mark.filterwarnings("ignore")
INPUTS = {name: padded()[name] for name in ("input_ids", "attention_mask")}


@pytest.fixture
def fresh_accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(params=["fast_model", "keep_logits", "MLMTrainer"])
def trained(request, tmp_path):
    """The model after a step, and a plain one with the same weights."""
    model = tiny_model(attention="eager")
    if request.param == "MLMTrainer":
        toy_trainer(tmp_path, model, max_steps=1).train()
    else:
        fast_model(model, keep_logits=request.param == "keep_logits")(**padded()).loss.backward()
    plain = tiny_model(attention="eager")
    plain.load_state_dict(model.state_dict())
    return model.eval(), plain.eval()


def test_torch_export(trained):
    model, plain = trained
    inputs = INPUTS | {"position_ids": torch.arange(INPUTS["input_ids"].shape[1])[None]}
    exported = torch.export.export(model, (), inputs, strict=False).module()
    torch.testing.assert_close(exported(**inputs).logits, plain(**inputs).logits)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.slow
def test_onnx(trained, tmp_path, dynamo):
    try:
        import onnxruntime
    except ImportError:
        missing("needs onnxruntime")
    model, plain = trained
    file = str(tmp_path / "model.onnx")
    torch.onnx.export(model, tuple(INPUTS.values()), file, input_names=[*INPUTS], dynamo=dynamo)
    session = onnxruntime.InferenceSession(file)
    (logits,) = session.run(None, {name: values.numpy() for name, values in INPUTS.items()})
    torch.testing.assert_close(torch.tensor(logits), plain(**INPUTS).logits)


def test_dynamic_quantization(trained):
    quantize = torch.ao.quantization.quantize_dynamic
    ours, theirs = (quantize(model, {torch.nn.Linear})(**INPUTS).logits for model in trained)
    torch.testing.assert_close(ours, theirs)


def test_its_class_has_the_same_name_and_signature_and_makes_ordinary_models():
    fast, plain = fast_model(tiny_model()), tiny_model()
    assert isinstance(fast, BertForMaskedLM)
    assert repr(fast) == repr(plain)
    assert inspect.signature(fast.forward).parameters == inspect.signature(plain.forward).parameters
    assert type(fast)(fast.config)(**padded()).logits is not None


def test_a_subclass_of_its_class_sees_the_logits():
    fast = fast_model(tiny_model())

    class Reading(type(fast)):
        def forward(self, **inputs):
            return super().forward(**inputs).logits

    fast(**padded())
    fast.__class__ = Reading
    torch.testing.assert_close(fast(**padded()), tiny_model()(**padded()).logits)


@pytest.mark.parametrize("order", ["before", "after", "after unwrapping"])
def test_accelerates_autocast_comes_off_and_the_model_stays_fast(fresh_accelerator, order):
    accelerator, model = Accelerator(cpu=True, mixed_precision="bf16"), tiny_model()
    exact = model(**padded()).loss.item()
    if order == "before":
        fast_model(model)
    accelerator.prepare(model)
    if order == "after unwrapping":
        accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    else:
        assert 1e-6 < abs(fast_model(model)(**padded()).loss.item() - exact) < 0.05
    model = accelerator.unwrap_model(fast_model(model), keep_fp32_wrapper=False)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        outputs = each(**padded())
        assert outputs.logits is None
        assert outputs.loss.item() == pytest.approx(exact, abs=1e-6)


class Failing(TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        raise KeyboardInterrupt


def failing_run(trainer):
    trainer.add_callback(Failing())
    with pytest.raises(KeyboardInterrupt):
        trainer.train()


USES = {
    "making it": lambda trainer: None,
    "train": lambda trainer: trainer.train(),
    "evaluate": lambda trainer: trainer.evaluate(),
    "predict": lambda trainer: trainer.predict(toy_rows(4)),
    "a run that raises": failing_run,
}


def traces(model):
    """Each module's class, its hooks and the names of its attributes."""
    return [
        (type(module), [*module._forward_hooks, *module._forward_pre_hooks], {*vars(module)})
        for module in model.modules()
    ]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("bf16", [False, True])
def test_mlm_trainer_leaves_nothing_on_the_model(fresh_accelerator, tmp_path, use, bf16):
    model = tiny_model()
    trainer = toy_trainer(tmp_path, model, max_steps=2, bf16=bf16)
    before = traces(model)
    USES[use](trainer)
    assert traces(model) == before
    assert type(model) is BertForMaskedLM
    assert b"mlm_collator" not in pickle.dumps(model)


def test_each_call_keeps_the_precision_and_the_savings_and_checks_nothing_again(
    fresh_accelerator, tmp_path
):
    model = tiny_model()
    exact = toy_trainer(tmp_path, model).evaluate()["eval_loss"]
    AcceleratorState._reset_state(reset_partial_state=True)
    trainer = toy_trainer(tmp_path, model, bf16=True, max_steps=1, learning_rate=0.0)
    trainer.train()
    first, checked = trainer.evaluate()["eval_loss"], savings_of(model)
    with rows_through(model.get_output_embeddings()) as logits:
        assert trainer.evaluate()["eval_loss"] == first != exact
    assert set(logits) == {0}
    assert [*map(id, savings_of(model))] == [*map(id, checked)]


@needs_transformers_5
@pytest.mark.slow
def test_a_second_evaluation_compiles_nothing(tmp_path):
    torch._dynamo.reset()
    backend = CompileCounterWithBackend("eager")
    model = torch.compile(tiny_model(), backend=backend)
    trainer = toy_trainer(tmp_path, model, rows=toy_rows(8))
    first = trainer.evaluate()["eval_loss"], backend.frame_count
    assert (trainer.evaluate()["eval_loss"], backend.frame_count) == first
    assert backend.frame_count > 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_loss_whose_layers_are_recomputed_after_the_call_has_its_gradients(tmp_path, reentrant):
    model, plain = (tiny_model(initializer_range=0.3) for _ in range(2))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    toy_trainer(tmp_path, model).compute_loss(model, padded()).backward()
    plain(**padded()).loss.backward()
    found, expected = ([weight.grad for weight in each.parameters()] for each in (model, plain))
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)
