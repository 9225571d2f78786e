"""A plain model gives each of our batches the right loss, or says to use fast_model."""

import copy
import io
import pickle
import re
from functools import partial

import datasets
import pytest
import torch
import transformers
from ranks import on_ranks
from support import (
    PAD,
    ROOT,
    tiny_model,
    toy_collator,
    toy_rows,
    toy_tokenizer,
    toy_trainer,
    training_arguments,
    weights,
    with_words,
)
from torch.nn.functional import cross_entropy
from torch.nn.parallel.scatter_gather import scatter
from torch.utils.data import DataLoader
from transformers import Trainer

from mlm_collator import DiffusionCollator, MLMTrainer, fast_model, pack_dataset

ROWS = datasets.Dataset.from_list(toy_rows(16, 3, 25))
KINDS = {
    "ordinary": (toy_collator(), ROWS),
    "pad labels": (toy_collator(label_pad="pad"), ROWS),
    "packed": (toy_collator(), pack_dataset(ROWS, 64)),
    "diffusion": (toy_collator(cls=DiffusionCollator), ROWS),
}
REFUSED = ["packed", "diffusion"]
model_of = partial(tiny_model, initializer_range=0.3)


def batch_of(kind):
    collator, rows = KINDS[kind]
    return collator.fixed()(rows[:])


def call(model, batch):
    """A model of transformers 4 takes no unknown argument."""
    return model(**{name: batch[name] for name in batch.keys() - {"packed", "loss_weights"}})


def trainer_for(folder, kind, model, size=16, rows=None, **settings):
    collator, own_rows = KINDS[kind]
    rows = own_rows if rows is None else rows
    settings |= {"per_device_train_batch_size": size, "per_device_eval_batch_size": 16}
    settings |= {"max_steps": 1, "optim": "sgd", "learning_rate": 1, "max_grad_norm": 0}
    return Trainer(model, training_arguments(folder, **settings), collator.fixed(), rows, rows)


def after_one_step():
    model = model_of()
    model(**batch_of("ordinary")).loss.backward()
    torch.optim.SGD(model.parameters(), 1).step()
    return weights(model)


def test_ordinary_batches_are_plain_tensors():
    own = [row | {"position_ids": [at % 3 for at in range(len(row["input_ids"]))]} for row in ROWS]
    for batch in (batch_of("ordinary"), toy_collator(packed=False)(own)):
        assert {type(values) for values in batch.values()} == {torch.Tensor}


@pytest.mark.filterwarnings("error:These position_ids")
def test_positions_from_0_that_the_caller_made_are_used_as_they_are():
    batch, plain = dict(batch_of("ordinary")), model_of("roberta")
    batch["position_ids"] = torch.arange(batch["input_ids"].shape[1]).expand_as(batch["input_ids"])
    torch.testing.assert_close(fast_model(model_of("roberta"))(**batch).loss, plain(**batch).loss)


@pytest.mark.filterwarnings("ignore:These position_ids")
def test_those_of_a_dataset_with_no_packed_column_are_a_sequences_own_even_with_no_restart():
    rows = [row | {"position_ids": list(range(len(row["input_ids"])))} for row in ROWS]
    collator = toy_collator().fixed()
    found = fast_model(model_of("roberta"))(**collator(rows)).loss
    torch.testing.assert_close(found, model_of("roberta")(**collator(ROWS)).loss)
    torch.testing.assert_close(model_of()(**collator(rows)).loss, model_of()(**collator(ROWS)).loss)


def saved_and_loaded(batch):
    torch.save(dict(batch), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


JOURNEYS = {
    "none": lambda batch: batch,
    "pickle": lambda batch: pickle.loads(pickle.dumps(batch)),
    "deepcopy": copy.deepcopy,
    "torch.save": saved_and_loaded,
    "device": lambda batch: {k: v.to("cpu", copy=True) for k, v in batch.items()},
    "rows": lambda batch: {k: torch.stack([*v]) for k, v in batch.items()},
    "halves": lambda batch: {k: torch.cat(v.chunk(2))[:] for k, v in batch.items()},
}


@pytest.mark.parametrize("journey", JOURNEYS.values(), ids=JOURNEYS)
def test_a_guard_survives_what_batches_go_through(journey):
    expected = call(model_of(), batch_of("ordinary")).loss
    torch.testing.assert_close(call(model_of(), journey(batch_of("pad labels"))).loss, expected)
    for kind in REFUSED:
        with pytest.raises(ValueError, match="fast_model"):
            call(model_of(), journey(batch_of(kind))).loss.backward()


def test_pinning_keeps_the_guards(monkeypatch):
    """Pinned memory needs an accelerator, so a copy stands in for it below torch's dispatch."""
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils.data._utils.pin_memory import pin_memory

    class Pinning(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "pin" in str(func):
                return False if "is_pinned" in str(func) else args[0].clone()
            return func(*args, **kwargs or {})

    for kind in KINDS:
        batch = batch_of(kind)
        with Pinning():
            pinned = pin_memory(batch)
        assert pinned["labels"].data_ptr() != batch["labels"].data_ptr()
        assert [(type(v), vars(v)) for v in pinned.values()] == [
            (type(v), vars(v)) for v in batch.values()
        ]


@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.slow
def test_workers_send_the_guards(context):
    collator, rows = KINDS["pad labels"]
    loader = DataLoader(
        list(rows), 16, collate_fn=collator.fixed(), num_workers=1, multiprocessing_context=context
    )
    losses = [call(model_of(), batch).loss for batch in (*loader, batch_of("ordinary"))]
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("kind", REFUSED)
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("action", ["train", "evaluate"])
@pytest.mark.filterwarnings("ignore:These position_ids")
def test_a_stock_trainer_stops_before_any_update(tmp_path, kind, workers, action):
    trainer = trainer_for(tmp_path, kind, model_of(), dataloader_num_workers=workers)
    if kind == "diffusion" and transformers.__version__ < "5":
        refusal = pytest.raises(TypeError, match="loss_weights")  # the model's own
    else:
        refusal = pytest.raises(ValueError, match=r"^[^\n]*fast_model[^\n]*$")
    with refusal:
        getattr(trainer, action)()
    assert weights(trainer.model).equal(weights(model_of()))


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.slow
def test_compiled_models_are_right_or_refused_too(fast):
    if not fast and torch.__version__ < "2.7" and transformers.__version__ >= "5":
        pytest.skip("transformers' own masking code does not compile on this torch")
    torch._dynamo.reset()
    expected = call(model_of(), batch_of("ordinary")).loss
    model = torch.compile(fast_model(model_of()) if fast else model_of(), backend="aot_eager")
    torch.testing.assert_close(call(model, batch_of("pad labels")).loss, expected)
    if fast:
        torch.testing.assert_close(model(**batch_of("packed")).loss, expected)
        torch.testing.assert_close(
            *(each(**batch_of("diffusion")).loss for each in (model, fast_model(model_of())))
        )
    for kind in [] if fast else REFUSED:
        with pytest.raises(ValueError, match="fast_model"):
            call(model, batch_of(kind)).loss.backward()


def test_a_model_that_ignores_the_pad_id_by_itself_gets_it_under_fast_model_too():
    class Labml(transformers.BertForMaskedLM):
        def forward(self, input_ids, attention_mask, labels):
            logits = super().forward(input_ids, attention_mask).logits
            return {"loss": cross_entropy(logits.mT, labels, ignore_index=PAD)}

    model, batch = Labml(model_of().config), batch_of("pad labels")
    torch.testing.assert_close(model(**batch), fast_model(model)(**batch))


@pytest.mark.parametrize("is_target", [lambda y: y != PAD, lambda y: y != -100, lambda y: y >= 0])
@pytest.mark.parametrize("fast", [False, True])
def test_a_models_loss_function_may_find_its_targets_in_any_usual_way(is_target, fast):
    def loss_function(logits, labels, **_):
        losses = cross_entropy(logits.mT, labels, reduction="none")
        return (losses * is_target(labels)).sum() / is_target(labels).sum()

    model = fast_model(model_of("modernbert")) if fast else model_of("modernbert")
    expected = model(**batch_of("ordinary")).loss
    model.loss_function = loss_function
    torch.testing.assert_close(model(**batch_of("pad labels")).loss, expected)


def test_fast_model_refuses_packed_rows_without_their_positions():
    batch = batch_of("packed")
    with pytest.raises(ValueError, match="needs their position_ids"):
        fast_model(model_of())(batch["input_ids"], batch["attention_mask"], labels=batch["labels"])


def test_a_model_that_mlm_trainer_has_used_still_refuses_an_unweighted_loss(tmp_path):
    model, batch = toy_trainer(tmp_path).model, KINDS["diffusion"][0](KINDS["packed"][1][:])
    # A model of transformers 4 refuses the unknown columns by itself.
    with pytest.raises((ValueError, TypeError), match=r"fast_model|unexpected keyword"):
        model(**batch).loss.backward()


class Narrow(transformers.BertForMaskedLM):
    def forward(self, input_ids, attention_mask=None, labels=None):
        return super().forward(input_ids, attention_mask, labels=labels)


class Overriding(Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).loss


@pytest.mark.parametrize(("kind", "slack"), [(Trainer, 1e-5), (Overriding, 0.05)])
def test_a_model_that_takes_no_count_gets_the_steps_mean_or_trainers_own(tmp_path, kind, slack):
    model = Narrow(model_of().config)
    rows = [row | {"position_ids": [*range(len(row["input_ids"]))]} for row in ROWS]
    expected = model(**batch_of("ordinary")).loss.item()
    settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4, "max_steps": 1}
    args = training_arguments(tmp_path, **settings)
    trainer = kind(fast_model(model), args, toy_collator().fixed(), rows)
    assert trainer.train().training_loss == pytest.approx(expected, rel=slack)


@pytest.mark.parametrize("kind", [Trainer, MLMTrainer])
def test_the_stock_collator_gets_no_column_that_it_cannot_pad(tmp_path, kind):
    rows = datasets.Dataset.from_list(with_words(toy_rows(8, vocab_size=50)))
    collator = transformers.DataCollatorForLanguageModeling(toy_tokenizer())
    trainer = kind(fast_model(tiny_model()), training_arguments(tmp_path), collator, rows)
    assert "word_ids" not in next(iter(trainer.get_train_dataloader()))


def test_a_loop_that_weighs_the_logits_by_itself_may_still_pass_the_labels():
    batch = batch_of("diffusion")
    expected = fast_model(model_of())(**batch).loss
    for model in (model_of(), fast_model(model_of(), keep_logits=True)):
        outputs = call(model, batch)
        losses = cross_entropy(outputs.logits.mT, batch["labels"], reduction="none")
        loss = (losses * batch["loss_weights"]).sum() / batch["loss_weights"].sum()
        torch.testing.assert_close(loss, expected)
        for use in (float, str, torch.Tensor.item, lambda x: (2 * x).backward(retain_graph=True)):
            with pytest.raises(ValueError, match="fast_model"):
                use(outputs.loss)
        loss.backward()


def test_a_loop_that_keeps_packed_sequences_apart_by_itself():
    batch = batch_of("packed")
    numbers = (batch["position_ids"] == 0).cumsum(1) * batch["attention_mask"]
    allowed = numbers[:, :, None] == numbers[:, None]
    mask = allowed if transformers.__version__ < "5" else torch.where(allowed, 0, -1e30)[:, None]
    loss = call(model_of(), {**batch, "attention_mask": mask}).loss
    torch.testing.assert_close(loss, call(model_of(), batch_of("ordinary")).loss)


@pytest.mark.parametrize("fast", [False, True])
def test_a_mask_made_from_the_batchs_is_taken_once_the_user_has_written_into_it(fast):
    batch, model = batch_of("packed"), fast_model(model_of()) if fast else model_of()
    numbers = (batch["position_ids"] == 0).cumsum(1)
    mask = batch["attention_mask"].bool()[:, None].repeat(1, numbers.shape[1], 1)

    def loss():
        shaped = mask if transformers.__version__ < "5" else mask[:, None]
        return call(model, {**batch, "attention_mask": shaped}).loss

    with pytest.raises(ValueError, match="packed"):
        loss()
    mask &= numbers[:, :, None] == numbers[:, None]
    torch.testing.assert_close(loss(), call(model_of(), batch_of("ordinary")).loss)


def test_no_write_into_a_flat_mask_keeps_packed_sequences_apart():
    batch = batch_of("packed")
    batch["attention_mask"] &= batch["input_ids"] != PAD
    batch["attention_mask"][:, 0] = 1
    with pytest.raises(ValueError, match="packed"):
        call(model_of(), batch)


@pytest.mark.parametrize("guarded", [True, False])
@pytest.mark.parametrize("left_out", [(), ("packed",), ("packed", "attention_mask")])
@pytest.mark.filterwarnings("ignore:These position_ids")
def test_fast_model_refuses_packed_rows_as_embeddings(guarded, left_out):
    model, batch = fast_model(model_of()), batch_of("packed")
    batch = {k: v if guarded else torch.tensor(v.tolist()) for k, v in batch.items()}
    embeddings = model.get_input_embeddings()(batch.pop("input_ids"))
    with pytest.raises(ValueError, match=r"packed.*input_ids"):
        model(inputs_embeds=embeddings, **{k: v for k, v in batch.items() if k not in left_out})


class OverridingOurs(MLMTrainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).loss


class DroppingWeights(MLMTrainer):
    def compute_loss(self, model, inputs, **options):
        del inputs["loss_weights"]
        return super().compute_loss(model, inputs, **options)


@pytest.mark.parametrize("kind", [OverridingOurs, DroppingWeights])
def test_mlm_trainer_refuses_an_override_that_leaves_out_the_weights(tmp_path, kind):
    trainer = kind(model_of(), training_arguments(tmp_path), *KINDS["diffusion"])
    with pytest.raises((ValueError, TypeError), match="loss_weights"):
        trainer.train()
    assert weights(trainer.model).equal(weights(model_of()))


@pytest.mark.parametrize("kind", [MLMTrainer, Trainer])
def test_stored_diffusion_batches_keep_their_weights(tmp_path, kind):
    collator = KINDS["diffusion"][0].fixed()
    stored = ROWS.map(lambda rows: dict(collator(rows, "np")), batched=True)
    model = model_of() if kind is MLMTrainer else fast_model(model_of())
    args = training_arguments(tmp_path, per_device_train_batch_size=16, max_steps=1)
    loss = kind(model, args, transformers.default_data_collator, stored).train().training_loss
    assert loss == pytest.approx(fast_model(model_of())(**batch_of("diffusion")).loss.item())


def test_a_closing_token_that_also_pads_stays_a_target_inside_a_function(tmp_path):
    tokenizer = copy.deepcopy(toy_tokenizer())
    tokenizer.pad_token = tokenizer.sep_token
    rows = [[tokenizer.cls_token_id, 20, 21] + [tokenizer.sep_token_id] * 9] * 4
    rows = [{"input_ids": ids, "labels": ids} for ids in rows]
    collator = DiffusionCollator(tokenizer).fixed()
    args = training_arguments(tmp_path)
    trainer = MLMTrainer(model_of(), args, lambda x: collator(x), processing_class=tokenizer)
    assert trainer.evaluate(rows)["eval_targets"] == (collator(rows)["labels"] != -100).sum() > 8


def test_only_the_guards_read_the_call_stack():
    readers = re.compile(r"currentframe|_getframe|inspect\.stack|f_back|extract_stack")
    sources = (ROOT / "mlm_collator").rglob("*.py")
    assert [path.name for path in sources if readers.search(path.read_text())] == ["guards.py"]


@pytest.mark.parametrize("kind", ["pad labels", *REFUSED])
def test_data_parallel_would_lose_the_guards_and_is_refused(kind):
    guarded = [each for each in batch_of(kind).values() if type(each) is not torch.Tensor]
    with pytest.raises(ValueError, match=r"DataParallel.*fast_model"):
        scatter(guarded, [0, 1])


@pytest.mark.parametrize("form", ["dataset", "list", "stream"])
def test_with_fast_model_the_columns_that_guide_masking_reach_the_collator(tmp_path, form):
    guides = {
        "special_tokens_mask": [1] * 11 + [0] * 51,
        "mask_weights": [1.0] * 11 + [0.0] * 10 + [1.0] * 41,
        "word_ids": [(at + 1) // 2 for at in range(62)],
    }
    rows = [row | guides for row in toy_rows(16, 60, 60)]
    rows = rows if form == "list" else datasets.Dataset.from_list(rows)
    rows = rows.to_iterable_dataset() if form == "stream" else rows
    args, collator = training_arguments(tmp_path, max_steps=1), toy_collator(unit="word")
    for batch in Trainer(fast_model(tiny_model()), args, collator, rows).get_train_dataloader():
        targets = batch["labels"] != -100
        assert not targets[:, :21].any()
        assert set(targets.sum(1).tolist()) <= {6, 8}  # 15% of 50 tokens, in words of two
        assert targets[:, 21:61:2].equal(targets[:, 22:61:2])


@pytest.mark.slow
def test_on_two_ranks(tmp_path):
    assert on_ranks(2, on_each_rank, tmp_path) == ["right or refused"] * 2


def on_each_rank(folder):
    expected = call(model_of(), batch_of("ordinary")).loss.item()
    packed = pack_dataset(ROWS, 35)
    for kind, rows in (("ordinary", ROWS), ("pad labels", ROWS), ("packed", packed)):
        assert len(rows) % 4 == 0, len(rows)  # or the ranks would repeat some
        settings = {"size": len(rows) // 4, "rows": rows, "gradient_accumulation_steps": 2}
        trainer = trainer_for(folder, kind, fast_model(model_of()), logging_steps=1, **settings)
        assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)
        torch.testing.assert_close(weights(trainer.model), after_one_step(), atol=1e-5, rtol=1e-4)

    for message, kind, model, rows in [
        ("fast_model", "packed", model_of(), packed),
        ("fast_model|loss_weights", "diffusion", model_of(), ROWS),
        ("MLMTrainer", "diffusion", fast_model(model_of()), ROWS),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            trainer_for(folder, kind, model, 4, rows).train()
    stream = datasets.Dataset.from_list(toy_rows(16, 9, 9)).to_iterable_dataset()
    trainer = trainer_for(folder, "pad labels", model_of(), 4, stream)
    if trainer.is_world_process_zero():  # which alone collates a stream, and sends its batches on
        with pytest.raises(ValueError, match="dispatch_batches"):
            next(iter(trainer.get_train_dataloader()))
    return "right or refused"
