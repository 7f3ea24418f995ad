import numpy as np
import pytest
from regression import fit, linear, scripted, squared_error, table

import jaxtrain as jt


def curves(axes):
    return {line.get_label(): line.get_xydata().tolist() for line in axes.lines}


def test_the_curves_are_the_history_with_the_best_epoch_marked(tmp_path):
    stopper = jt.EarlyStopping("val_loss")
    evaluate = scripted([3, 1, np.nan, 2])
    run = fit(linear(), epochs=4, stopper=stopper, evaluate=evaluate, workdir=tmp_path / "run")
    (axes,) = jt.load_run(tmp_path / "run").plot(file=tmp_path / "curves.PNG").axes
    drawn = curves(axes)
    assert drawn["training"] == [[line["epoch"], line["loss"]] for line in run.history]
    np.testing.assert_equal(drawn["validation"], [[1, 3], [2, 1], [3, np.nan], [4, 2]])
    assert drawn["best epoch: 2"][0][0] == 2 and [[2, 1]] in drawn.values()
    assert (tmp_path / "curves.PNG").read_bytes().startswith(b"\x89PNG")


def test_other_metrics_are_drawn_on_request_and_evaluations_by_their_step():
    run = fit(linear(), eval_every=2)
    figure = run.plot(["loss", "grad_norm"])
    assert [axes.get_title("left") for axes in figure.axes] == ["loss", "grad_norm"]
    assert [step for step, _ in curves(figure.axes[1])["training"]] == [2, 4, 6, 8]
    assert figure._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(jt.JaxtrainError, match="Did you mean 'loss'"):
        run.plot("los")
    with pytest.raises(jt.JaxtrainError, match=r"must end in \.png"):
        run.plot(file="curves")


def test_an_ensemble_has_a_curve_and_a_mark_for_each_member():
    ensemble = jt.fit_ensemble(
        lambda seed: linear(seed=seed),
        squared_error,
        jt.data.arrays(table(), batch_size=16),
        learning_rates=[0.1, 0],
        epochs=3,
        stopper=jt.EarlyStopping("loss", min_delta=1e-3, patience=1),
        progress=False,
    )
    lines = ensemble.run.plot().axes[0].lines
    assert [len(line.get_xdata()) for line in lines] == [3, 1, 2, 1]
