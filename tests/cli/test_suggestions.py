import pytest

from igo_timm.cli._main import main


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("train --wieght-decay 1", "did you mean --weight-decay?"),
        ("train --batch_size=4", "did you mean --batch-size?"),
        ("train -lr 1", "did you mean --lr?"),
        ("predict run photo --top-k 2", "did you mean --topk?"),
        ("train --gpu", "see --help"),
        ("train --loss mse", "see --help"),
        ("train --save-dir runs", "see --help"),
    ],
)
def test_only_a_close_flag_is_suggested(arguments, advice, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert capsys.readouterr().err.partition("; ")[2] == f"{advice}\n"
