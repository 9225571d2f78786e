"""A kernel for GELU that the real `kernels` library loads from a folder, as it would from the Hub.

Like some of the Hub's, it has no backward pass, so a model may use it only in evaluation mode.
"""

import json
import uuid

_SOURCE = """
import types

import torch


class Gelu(torch.nn.Module):
    has_backward = False

    def forward(self, input):
        return torch.nn.functional.gelu(input.detach())


layers = types.SimpleNamespace(Gelu=Gelu)
"""


def use_local_kernel(model, folder):
    """Leave the model as `from_pretrained` does on a GPU: each `train()` or `eval()` swaps GELU."""
    from kernels import LocalLayerRepository
    from transformers import KernelConfig

    device = model.device.type
    metadata = {
        "id": f"_gelu_{uuid.uuid4().hex}",
        "name": "gelu",
        "version": 1,
        "license": "Apache-2.0",
        "python-depends": [],
        "backend": {"type": device},
    }
    (folder / "metadata.json").write_text(json.dumps(metadata))
    (folder / "__init__.py").write_text(_SOURCE)
    mapping = {"GeLU": {device: LocalLayerRepository(folder, layer_name="Gelu")}}
    model.kernel_config = KernelConfig(kernel_mapping=mapping, inherit_mapping=False)
    model.set_use_kernels(True)
