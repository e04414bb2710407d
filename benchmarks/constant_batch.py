"""What igo_timm itself costs: each way in, at a batch that never changes, against its plain form.

Each pair trains the same model on the same samples under AdamW and a cosine, and is timed whole, with its
set-up. The small models' updates take a few milliseconds, so they show our cost for each update. The large
ones show any cost that grows with the model. throughput.py does the same for our own trainer.
"""

import contextlib
import logging
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import contenders
import timm
import torch
import transformers
from harness import DEVICE, in_turn, parser, print_hardware, print_ratio, wait_for_device
from time_saved import library_sequences, script_run
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import igo_timm

WAYS = ("trainer", "script", "loader")
CONSTANT = "0:1x"
SEQUENCES, IMAGES = 4, 16  # The batch sizes.


class Size(NamedTuple):
    """A Llama's width and depth, an image model, and the updates for which each is timed."""

    width: int
    layers: int
    image_model: str
    updates: int


SIZES = {"small": Size(96, 2, "convnet_cifar_small", 160), "large": Size(512, 6, "resnet18_cifar", 6)}


def seconds_of(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    wait_for_device()
    return time.perf_counter() - start


def trainer(size: Size, ours: bool) -> float:
    shape = {"hidden_size": size.width, "intermediate_size": 3 * size.width}
    shape |= {"num_hidden_layers": size.layers, "num_attention_heads": size.width // 32}
    config = transformers.AutoConfig.for_model("llama", vocab_size=256, use_cache=False, **shape)
    with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(None):
        args = transformers.TrainingArguments(
            output,
            per_device_train_batch_size=SEQUENCES,
            lr_scheduler_type="cosine",
            num_train_epochs=1,
            use_cpu=DEVICE.type == "cpu",
            save_strategy="no",
            disable_tqdm=True,
            report_to="none",
        )
        model = transformers.AutoModelForCausalLM.from_config(config)
        built = transformers.Trainer(model, args, train_dataset=library_sequences(size.updates * SEQUENCES))
        if ours:
            igo_timm.attach(built, igo_timm.IGOConfig(batch_schedule=CONSTANT))
        return seconds_of(built.train)


def script(path: Path, folders: str, size: Size, ours: bool) -> float:
    opt = f"igo_adamw --opt-kwargs batch_schedule={CONSTANT}" if ours else "adamw"
    return script_run(path, folders, opt, epochs=1, model=size.image_model).seconds


def loader(size: Size, ours: bool) -> float:
    count = size.updates * IMAGES
    samples = TensorDataset(torch.randn(count, 3, 32, 32), torch.randint(100, (count,)))
    batches = DataLoader(samples, IMAGES, shuffle=True)
    model = timm.create_model(size.image_model).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, size.updates)

    def loss(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE))

    def plain_loop() -> None:
        for batch in batches:
            loss(*batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

    def our_loop() -> None:
        updates = igo_timm.IGOLoader(
            batches, optimizer, epochs=1, schedule=scheduler, schedule_steps="update", batch_schedule=CONSTANT
        )
        for update in updates:
            for batch, weight in update:
                (loss(*batch) * weight).backward()
            optimizer.step()
            optimizer.zero_grad()

    return seconds_of(our_loop if ours else plain_loop)


def main() -> None:
    flags = parser(__doc__, repeats=7)
    flags.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    flags.add_argument("--sizes", nargs="+", choices=list(SIZES), default=list(SIZES))
    flags.add_argument("--timm-script", type=Path, help="train.py from timm's repository.")
    args = flags.parse_args()
    if "script" in args.ways and not (args.timm_script and args.timm_script.is_file()):
        flags.error("the way script needs --timm-script, the path of train.py; or leave it out of --ways")
    logging.disable(logging.WARNING)  # Each run would print its plan and its progress.
    print_hardware()
    for name in args.sizes:
        size = SIZES[name]
        with tempfile.TemporaryDirectory() as folders:
            if "script" in args.ways:
                task = contenders.Task("", args.dataset, size.updates * IMAGES)
                contenders.write_class_folders(task, Path(folders))
            ways: dict[str, Callable[[Size, bool], float]] = {
                "trainer": trainer,
                "script": partial(script, args.timm_script, folders),
                "loader": loader,
            }
            for way in args.ways:
                print(f"\n{way}, {name}; threads: {torch.get_num_threads()}")
                arms = {"plain": partial(ways[way], size, False), "ours": partial(ways[way], size, True)}
                arms["ours"]()  # Imports and kernels load on first use.
                print_ratio(in_turn(arms, args.repeats, "s"), "plain", "ours")


if __name__ == "__main__":
    main()
