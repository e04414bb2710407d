"""Peak memory of the disk path at one and at ten times CIFAR-100's size. Needs Linux.

    python benchmarks/data_memory.py

For each size, a fresh process opens synthetic parquet files with an empty cache and reads an epoch.
"""

import argparse
import contextlib
import io
import multiprocessing
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

SHARD_ROWS = 5000
BATCH_SIZE = 256


def write_shards(folder: Path, rows: int) -> None:
    """Write 32×32 noise in 100 classes, in row groups of 100 as the Hub does."""
    files = []
    for pixels in np.random.default_rng(0).integers(0, 256, (100, 32, 32, 3), dtype=np.uint8):
        stream = io.BytesIO()
        Image.fromarray(pixels).save(stream, "PNG")
        files.append(stream.getvalue())
    sizes = {f"train-{start:08}": min(SHARD_ROWS, rows - start) for start in range(0, rows, SHARD_ROWS)}
    for name, size in {**sizes, "test": 1000}.items():
        labels = [row % 100 for row in range(size)]
        shard = pa.table({"image": [files[label] for label in labels], "label": labels})
        pq.write_table(shard, folder / f"{name}.parquet", row_group_size=100)


def read_epoch(folder: Path, rows: int) -> None:
    # Imported here, so that the measuring process shares none of these libraries' pages.
    import datasets
    import torch

    from igo_timm._order import epoch_order
    from igo_timm.trainer.data._open import open_data
    from igo_timm.trainer.data._settings import DataSettings

    multiprocessing.set_start_method("fork", force=True)  # Linux's default, which being spawned replaced.
    datasets.disable_progress_bars()
    datasets.config.HF_DATASETS_CACHE = folder / ".cache"
    data = open_data(folder, DataSettings(data_path="disk"), seed=0, device=torch.device("cpu"))
    batches = np.split(epoch_order(len(data.train), seed=0, epoch=0), range(BATCH_SIZE, rows, BATCH_SIZE))
    assert sum(len(labels) for _, labels in data.train.batches(batches, epoch=0)) == rows


def memory_in_use(pid: int) -> Counter[str]:
    """Return the kibibytes of a process and its workers by kind, with shared pages counted once."""
    total: Counter[str] = Counter()
    with contextlib.suppress(psutil.Error, OSError):  # A process may end at any moment.
        parent = psutil.Process(pid)
        for process in (parent, *parent.children()):
            for line in Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()[1:]:
                kind, size, _ = line.split()
                total[kind.rstrip(":")] += int(size)
    return total


def measure(rows: int) -> tuple[float, float]:
    """Return the peaks, in MiB, of allocated memory and of mapped files."""
    allocated = mapped = 0
    with tempfile.TemporaryDirectory() as name:
        write_shards(Path(name), rows)
        process = multiprocessing.get_context("spawn").Process(target=read_epoch, args=(Path(name), rows))
        process.start()
        while process.pid is not None and process.is_alive():
            now = memory_in_use(process.pid)
            allocated, mapped = (
                max(allocated, now["Pss_Anon"] + now["Pss_Shmem"]),
                max(mapped, now["Pss_File"]),
            )
            process.join(timeout=0.2)
    if process.exitcode != 0:
        raise SystemExit(f"Reading {rows} rows failed.")
    return allocated / 1024, mapped / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rows", type=int, default=50_000, help="size of the smaller data set")
    rows = parser.parse_args().rows
    peaks = []
    for size in (rows, 10 * rows):
        allocated, mapped = measure(size)
        peaks.append(allocated)
        print(
            f"{size:>9,} images: {allocated:,.0f} MiB allocated, {mapped:,.0f} MiB of mapped files",
            flush=True,
        )
    print(f"Ten times the data allocates {peaks[1] / peaks[0]:.2f} times the memory.")


if __name__ == "__main__":
    main()
