"""Peak memory of a run at batch 8,192 against one at 256, both with a micro-batch of 256."""

import resource
import tempfile

import torch
from harness import DEVICE, alone, in_turn, parser, print_hardware, print_ratio

import igo_timm
from igo_timm.cli._allocator import keep_freed_memory


def peak_mebibytes(dataset: str, batch_size: int) -> float:
    """A GPU's allocated memory, or else the process's resident memory, as Linux reports it."""
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as output:
        igo_timm.train(
            "convnet_cifar",
            dataset,
            output=output,
            opt="shb",
            epochs=1,
            batch_size=batch_size,
            micro_batch_size=256,
            train_num_samples=2 * 8192,
            val_num_samples=1024,
            progress=False,
        )
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def main() -> None:
    args = parser(__doc__).parse_args()
    print_hardware()
    contenders = {f"batch {size}": alone(peak_mebibytes, args.dataset, size) for size in (8192, 256)}
    contenders["batch 256"]()  # Fills the cache, which takes memory of its own.
    print_ratio(in_turn(contenders, args.repeats, "MiB"), "batch 8192", "batch 256")


if __name__ == "__main__":
    main()
