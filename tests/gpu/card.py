"""What the GPU at hand can do, and how a step on it is held against the plain model's."""

import pytest
import torch
from support import toy_trainer

from mlm_collator.fast.outputs import relative_error

HAS_FLASH = torch.cuda.get_device_capability() >= (8, 0)
HALF = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
ON_GPU = {"use_cpu": False, "bf16" if torch.bfloat16 == HALF else "fp16": True}
LOSS_SCALE = 256  # or small gradients would vanish in float16

needs_flash = pytest.mark.skipif(not HAS_FLASH, reason="flash attention needs Ampere or later")
ATTENTIONS = ["sdpa", "eager", pytest.param("flash_attention_2", marks=needs_flash)]


def gpu_trainer(folder, *arguments, **settings):
    """In half precision. No step overflows, as one would while fp16 looks for its scale."""
    return with_small_loss_scale(toy_trainer(folder, *arguments, **ON_GPU | settings))


def with_small_loss_scale(trainer):
    if trainer.accelerator.scaler is not None:
        trainer.accelerator.scaler = torch.amp.GradScaler(init_scale=LOSS_SCALE)
    return trainer


def on_gpu(batch):
    return {name: values.cuda() for name, values in batch.items()}


def gradient_of(model):
    """Every weight's, in one vector."""
    weights = model.parameters()
    parts = [torch.zeros_like(each) if each.grad is None else each.grad for each in weights]
    return torch.cat([part.flatten().float() for part in parts])


def step(model, batch, dtype=HALF):
    """The loss and the gradient, under autocast unless `dtype` is float32."""
    model.zero_grad()
    with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        loss = model(**batch).loss
    (loss * LOSS_SCALE).backward()
    return loss.detach().float(), gradient_of(model) / LOSS_SCALE


def assert_as_near_as(found, rounded, exact):
    """Our step must be about as near to the plain one in float32 as the `rounded` plain one is."""
    errors, plain_errors = (list(map(relative_error, each, exact)) for each in (found, rounded))
    assert max(errors) <= 3 * max(plain_errors) + 1e-4, (errors, plain_errors)
