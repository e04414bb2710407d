"""What `igo-timm measure` measures: a run's stored model, or a model as a run would start with it."""

from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import timm

from igo_timm._errors import IGOError
from igo_timm.data._info import DataInfo
from igo_timm.data._open import open_data
from igo_timm.data._settings import DEFAULT_DATASET, DataSettings
from igo_timm.measure._estimates import summarise
from igo_timm.training._export import read_weights
from igo_timm.training._folder import read_config
from igo_timm.training._measuring import Prober
from igo_timm.training._model import build_model, load_weights, model_config
from igo_timm.training._precision import Numerics, choose_precision
from igo_timm.training._processes import Processes
from igo_timm.training._settings import check_run
from igo_timm.training._trial import Trial, is_out_of_memory


def measure_run(run: str, dataset: str | None, max_samples: int | None, **flags: Any) -> dict[str, Any]:
    """The last weights, on the run's training data. `flags` replace the run's settings."""
    config = read_config(run)
    folder = Path(run, "model")
    weights = read_weights(folder)
    if not (folder / "config.json").exists():
        raise IGOError(f"{run} did not train a timm model; call igo_timm.measure_noise(your_module, loader)")
    if dataset is None and not config["dataset"]:
        raise IGOError(f"{run} was given its data as an object; name the data with --dataset")
    if flags.get("precision", "auto") == "auto":
        flags["precision"] = config["precision"]
    kept = ("seed", "smoothing", "batch_size", *(field.name for field in fields(DataSettings)))
    stored = {name: config["settings"][name] for name in kept if name in config["settings"]}
    settings = check_run(**(stored | flags))
    processes = Processes()
    data = open_data(
        dataset or config["dataset"],
        settings.data,
        seed=settings.train.seed,
        device=processes.device,
        stored=DataInfo(**config["data"]),
    )
    model = timm.create_model(f"local-dir:{folder}")
    load_weights(model, weights)
    numerics = Numerics(processes.device, settings.train.precision, config["channels_last"])
    numerics.place(model)
    size = flags.get("micro_batch_size") or min(config["micro_batch_size"], settings.train.batch_size)
    return _measure(Prober(model, data.train, settings.train, numerics, processes, size), max_samples)


def measure_model(name: str, dataset: str | None, max_samples: int | None, **flags: Any) -> dict[str, Any]:
    """The weights with which `train` would start, given the same flags."""
    run = check_run(name, **flags)
    settings, processes = run.train, Processes()
    model_cfg = model_config(name, settings)
    data = open_data(
        dataset or DEFAULT_DATASET,
        run.data,
        seed=settings.seed,
        device=processes.device,
        model_cfg=model_cfg,
        pretrained=settings.pretrained,
    )
    model = build_model(name, model_cfg, data.info, settings, settings.pretrained)
    precision = processes.on_main(lambda: choose_precision(settings.precision, model, processes.device))
    numerics = Numerics(processes.device, precision, channels_last=True)
    numerics.place(model)
    Trial(model, data.info, numerics).check_model()
    processes.copy_from_main([*model.parameters(), *model.buffers()])
    size = flags.get("micro_batch_size") or -(-settings.batch_size // processes.count)
    return _measure(Prober(model, data.train, settings, numerics, processes, size), max_samples)


def _measure(prober: Prober, max_samples: int | None) -> dict[str, Any]:
    size, population = prober.micro_batch_size, len(prober.split)
    try:
        probe = prober.probe(max_samples or population, size * prober.processes.count)
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise IGOError(f"out of memory at --micro-batch-size {size}; lower it") from error
        raise
    return asdict(summarise(probe, population))
