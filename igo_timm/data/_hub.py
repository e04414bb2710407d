"""Data sets on the Hugging Face Hub."""

import datasets
import huggingface_hub

from igo_timm._errors import IGOError

_PATIENCE_SECONDS = 5.0


def read_hub(name: str) -> datasets.DatasetDict:
    """Load a data set from the Hub, or from the cache where the Hub does not answer."""
    was_offline = datasets.config.HF_HUB_OFFLINE
    offline = was_offline or not _hub_answers()
    datasets.config.HF_HUB_OFFLINE = (
        offline  # Left alone, `datasets` retries for long before it tries its cache.
    )
    try:
        return datasets.load_dataset(name)
    except Exception as error:  # The Hub's client, its HTTP library and each builder have their own classes.
        cause = "the Hub cannot be reached" if offline else " ".join(str(error).split()).rstrip(".")
        raise IGOError(
            f"{name!r} is not a local path, and loading it from the Hugging Face Hub failed: {cause}. "
            "Point --dataset at a local copy: parquet files, a save_to_disk folder or class folders."
        ) from error
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline


def _hub_answers() -> bool:
    try:
        reply = huggingface_hub.get_session().head(datasets.config.HF_ENDPOINT, timeout=_PATIENCE_SECONDS)
    except Exception:  # The HTTP library differs between versions of the Hub's client.
        return False
    return reply.status_code not in (502, 503, 504)
