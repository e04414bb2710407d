import pytest
import torch

from tests.trainer.toys import train_net

pytestmark = pytest.mark.filterwarnings("ignore:This run makes only")


@pytest.mark.parametrize(("rescale", "threshold"), [(True, 0.5e-3), (False, 1e-3)])
def test_a_rescaled_update_is_clipped_at_the_threshold_over_the_root_of_k(
    toy_images, tmp_path, monkeypatch, rescale, threshold
):
    thresholds, clip = [], torch.nn.utils.clip_grad_norm_
    monkeypatch.setattr(
        torch.nn.utils, "clip_grad_norm_", lambda each, most: thresholds.append(most) or clip(each, most)
    )
    schedule = {"batch_size": 5, "batch_schedule": "0:1x 50%:4x", "rescale": rescale, "train_num_samples": 40}
    train_net(toy_images, tmp_path, opt="adamw", sched="cosine", epochs=2, clip_grad=1e-3, **schedule)
    assert thresholds == [1e-3] * 8 + [threshold] * 2
