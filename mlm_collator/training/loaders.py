from ..private import torch_loader

inner = torch_loader
