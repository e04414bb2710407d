"""One of two processes that measure a saved problem with several kinds of loader."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from igo_timm import IGOError
from igo_timm.measure._noise import measure_noise

if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    dist.init_process_group("gloo")
    model, inputs, targets = torch.load(folder / "problem.pt", weights_only=False)
    model = torch.nn.parallel.DistributedDataParallel(model)
    data = TensorDataset(inputs, targets)
    uneven = (torch.arange(len(data)) % 3 == 0) == bool(rank)
    loaders = {
        "sampler": DataLoader(data, sampler=DistributedSampler(data)),
        "uneven": DataLoader(TensorDataset(*data[uneven]), 2),
        "one_empty": [] if rank else list(DataLoader(data)),
        "same_loader": DataLoader(data, 4, shuffle=True),
        "same_list": list(DataLoader(data, 4)),
        "one_broken": [(x * (torch.nan if rank else 1), y) for x, y in DataLoader(data, 4)],
    }
    results = {}
    for name, loader in loaders.items():
        try:
            results[name] = asdict(measure_noise(model, loader))
        except IGOError as error:
            results[name] = str(error)
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
