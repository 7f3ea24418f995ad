"""Every network's training step lowers for accelerators, which needs none of them."""

import pytest
from lines import glyph_lines
from regression import lowered
from series import weekly_sales

import jaxtrain as jt
from jaxtrain._train._loop import Loop
from jaxtrain._train._row_flow import row_use
from jaxtrain.zoo._registry import _BUILT_IN

OPTIONS = {"devices": 2, "batch_size": 4, "progress": False}
RECOGNIZERS = {
    "recognizer": {},
    "kraken": {"spec": "kraken"},
    "conformer": {"model": "conformer"},
    "ppocrv6": {"model": "ppocrv6", "optimizer": "sgd"},
}


class Lowered(Exception):
    pass


@pytest.mark.parametrize(
    ("network", "precision"),
    [
        *((network, "bfloat16") for network in [*_BUILT_IN, "recognizer", "kraken"]),
        *((network, "float32") for network in ["blend", "deepar", "recognizer"]),
    ],
)
def test_the_step_lowers_for_tpu_and_cuda(
    network, precision, monkeypatch, tiny_pretrained, miniature_ppocr
):
    def lower(loop):
        batch = loop.train.example().batch_shapes()
        # Chronos-3's forecast leaves out the passes that no row needs, which looks like mixing.
        modes = [True] if network == "chronos-3" else [True, False]
        for training in modes:  # Or its batches would not be shared out by `pmap`.
            assert not row_use(loop.step.objective, batch, training=training).needs_whole_batch
        raise Lowered(lowered(loop, "tpu", "cuda"))

    monkeypatch.setattr(Loop, "run", lower)
    with pytest.raises(Lowered) as caught:
        if network not in RECOGNIZERS:
            own = {"model": network}
            if network in tiny_pretrained:
                own = tiny_pretrained[network] | {"epochs": 1}
            jt.forecast.train(weekly_sales(), horizon=7, precision=precision, **OPTIONS | own)
        else:
            jt.ocr.train(glyph_lines(10), **RECOGNIZERS[network], precision=precision, **OPTIONS)
    assert "all_reduce" in caught.value.args[0]
    assert ("bf16" in caught.value.args[0]) == (precision == "bfloat16")
