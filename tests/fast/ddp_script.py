"""Two ranks whose batches take different paths still get the ordinary gradients."""

import torch
import torch.distributed as dist
from support import gradients, toy_rows
from torch.nn.parallel import DistributedDataParallel
from twins import padded, twins

from mlm_collator.pretrain import distributed

if __name__ == "__main__":
    dist.init_process_group("gloo")
    models = [DistributedDataParallel(model) for model in twins()]
    rows = toy_rows(4, 20, 20) if dist.get_rank() else toy_rows(4)
    for rate in (0.15, 0.15 * dist.get_rank(), 0.15):
        batch = padded(rows, mlm_probability=rate)
        torch.testing.assert_close(*(gradients(each, each(**batch).loss) for each in models))
    print("same gradients")
    distributed.close()
