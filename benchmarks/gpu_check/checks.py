"""What must be right on the device: each attention route, dropout, the waits and `train.py`."""

from __future__ import annotations

import copy
import json
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModelForMaskedLM, PreTrainedModel, TrainerCallback

from mlm_collator import MLMCollator, fast_model, pack_dataset
from mlm_collator.fast import call, unpadding
from mlm_collator.fast.attention.kernels import AttentionOptions, FlashAttention, PaddedAttention
from mlm_collator.fast.checks.verify_attention import LayerCall, check_kernel
from mlm_collator.fast.loss import cross_entropy
from mlm_collator.fast.outputs import relative_error

from ..inputs import random_paragraphs, tokenizer
from ..runs import Subject, new_trainer
from .local_kernel import use_local_kernel
from .parts import Checks

DTYPES = ("bfloat16", "float16", "float32")
MODELS = ("bert", "modernbert")  # the second has a sliding window
_LOSS_SCALE = 1024  # or small gradients would vanish in float16


def routes(device: str) -> Checks:
    checks = {}
    for dtype in DTYPES if device == "cuda" else ("bfloat16", "float32"):
        for kernel in _kernels(device, dtype):
            checks[f"dropout, {kernel.__name__}, {dtype}"] = partial(
                _dropout, device, dtype, kernel
            )
            for model, rows in product(MODELS, ("padded", "packed")):
                title = f"{model}, {rows}, {kernel.__name__}, {dtype}"
                checks[title] = partial(_agreement, device, dtype, kernel, model, rows)
        checks[f"loss in chunks, {dtype}"] = partial(
            _agreement, device, dtype, PaddedAttention, "bert", "padded", chunked=True
        )
    if hasattr(PreTrainedModel, "kernels_mode"):  # earlier releases load no kernel by default
        checks["a Hub kernel with no backward pass"] = partial(_hub_kernel, device)
    return checks | ({"a step of MLMTrainer": _no_wait} if device == "cuda" else {})


def compiled(device: str, dtype: str) -> Checks:
    kernel = _kernels(device, dtype)[0]
    check = partial(_agreement, device, dtype, kernel, compiled=True)
    title = f"{kernel.__name__}, {dtype}, compiled"
    return {
        f"bert, padded, {title}": partial(check, "bert", "padded"),
        f"modernbert, packed, loss in chunks, {title}": partial(
            check, "modernbert", "packed", chunked=True
        ),
    }


def _kernels(device: str, dtype: str) -> list[Any]:
    has_flash = device == "cuda" and torch.cuda.get_device_capability() >= (8, 0)
    return [*[FlashAttention] * (has_flash and dtype != "float32"), PaddedAttention]


def _dropout(device: str, dtype: str, kernel: Any) -> str:
    for half_window in (None, 16):
        options = AttentionOptions(None, 0.0, half_window)
        call = LayerCall((torch.Size([4, 64]),) * 3, getattr(torch, dtype), options)
        check_kernel(kernel, call, torch.device(device))
    return "both passes drop the same weights"


def _agreement(
    device: str,
    dtype: str,
    kernel: Any,
    family: str,
    rows: str,
    *,
    chunked: bool = False,
    compiled: bool = False,
) -> str:
    """Our step must be about as near to the plain one in float32 as the plain one in `dtype` is."""
    plain, collator = _model(family).to(device), MLMCollator(tokenizer("numbers", 1000)).fixed()
    examples = random_paragraphs(16, 128, 1000)
    ours = collator((pack_dataset(examples, 256) if rows == "packed" else examples)[:])
    padded = collator(examples[:]).to(device)
    exact, rounded = (_step(plain, padded, device, each) for each in ("float32", dtype))

    with ExitStack() as stack:
        stack.enter_context(patch.object(call, "LEAST_WORK", 0))
        stack.enter_context(patch.object(unpadding, "GroupedAttention", PaddedAttention))
        if kernel is PaddedAttention:
            stack.enter_context(patch.object(FlashAttention, "devices", ()))
        for module in (call, cross_entropy) if chunked else ():
            stack.enter_context(patch.object(module, "chunk_rows", lambda *_: 64))
        made = stack.enter_context(patch.object(call, "UnpaddedRow", wraps=call.UnpaddedRow))
        fast: Any = fast_model(copy.deepcopy(plain))
        backend = "inductor" if device == "cuda" else "aot_eager"
        found = _step(
            torch.compile(fast, backend=backend) if compiled else fast, ours, device, dtype
        )

    assert made.called, "The padding was not skipped."
    assert made.call_args.args[1].kernel is kernel, "The kernel failed its verification."
    errors, own_errors = (list(map(relative_error, each, exact)) for each in (found, rounded))
    line = "the loss is off by {:.1e} and the gradients by {:.1e}".format(*errors)
    line += " (the plain model's: {:.1e} and {:.1e})".format(*own_errors)
    assert max(errors) <= 3 * max(own_errors) + 1e-4, line
    return line


def _hub_kernel(device: str) -> str:
    plain, collator = _model("bert").to(device), MLMCollator(tokenizer("numbers", 1000)).fixed()
    batch = collator(random_paragraphs(16, 128, 1000)[:]).to(device)
    fast: Any = fast_model(copy.deepcopy(plain))
    with TemporaryDirectory() as folder:
        use_local_kernel(fast, Path(folder))
        assert fast.eval().train()(**batch).logits is None, "The savings are off."
        found, exact = (_step(model, batch, device, "float32") for model in (fast, plain))
    error = max(map(relative_error, found, exact))
    assert error < 5e-3, f"The loss or the gradients are off by {error:.1e}."
    return "the savings are on, and every weight has its gradient"


def _model(family: str) -> Any:
    """Weights large enough that attention matters, and no dropout."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    sizes |= {"vocab_size": 1000, "num_hidden_layers": 2, "pad_token_id": 0}
    others: dict[str, Any] = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    if family == "modernbert":
        others = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 2)
        others["local_attention"] = 32
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, initializer_range=0.1, **sizes, **others)
    return AutoModelForMaskedLM.from_config(config).train()


def _step(model: Any, batch: Any, device: str, dtype: str) -> tuple[torch.Tensor, torch.Tensor]:
    with torch.autocast(device, getattr(torch, dtype), enabled=dtype != "float32"):
        loss = model(**batch).loss
    gradients = torch.autograd.grad(loss * _LOSS_SCALE, list(model.parameters()))
    return loss.detach(), torch.cat([each.flatten() for each in gradients])


def _no_wait() -> str:
    class Forbidding(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, *others: Any, **_: Any) -> None:
            torch.cuda.set_sync_debug_mode("error" if 2 <= state.global_step < 6 else "default")

    with TemporaryDirectory() as folder, ExitStack() as stack:
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
        model, rows = Subject("small", "numbers").build(), random_paragraphs(6 * 32, 256)
        settings = {"use_cpu": False, "bf16": True, "num_train_epochs": 1}
        trainer = new_trainer(model, folder, ours=True, rows=rows, words="numbers", **settings)
        trainer.add_callback(Forbidding())
        trainer.train()
    return "the host never waits for the GPU"


def train_py(device: str) -> Checks:
    return {"train.py": partial(_resume, device)}


def _resume(device: str) -> str:
    steps, script = 200 if device == "cuda" else 4, Path(__file__).parents[2] / "train.py"
    command = [sys.executable, str(script), f"--max_steps={steps}", f"--save_steps={steps // 2}"]
    command += [f"--use_cpu={device == 'cpu'}", "--max_eval_samples=64"]
    losses = []
    with TemporaryDirectory() as folder:
        resume = f"--resume_from_checkpoint=whole/checkpoint-{steps // 2}"
        for name, flags in (("whole", []), ("resumed", [resume])):
            flags.append(f"--output_dir={name}")
            done = subprocess.run([*command, *flags], cwd=folder, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr[-3000:]
            scores = json.loads(Path(folder, name, "eval_results.json").read_bytes())
            losses.append(scores["eval_loss"])
    line = "the held-out loss is {:.3f}, and {:.3f} after a resume".format(*losses)
    assert abs(losses[0] - losses[1]) < 0.05, line
    return line
