import numpy as np
import pandas as pd
import pytest
from series import DECILES, LINEAR, weekly_sales

import jaxtrain as jt


def test_an_ensemble_forecasts_the_mean_of_its_members_lone_runs(tmp_path):
    sales, rates = weekly_sales(), [0.01, 0.0]
    options = LINEAR | {
        "refit": True,
        "epochs": 5,
        "patience": 1,
        "seed": 3,
        "schedule": "constant",
    }
    trained = jt.forecast.train(sales, ensemble=2, member_lr=rates, workdir=tmp_path, **options)
    alone = [jt.forecast.train(sales, **options | {"seed": 3 + i, "lr": rates[i]}) for i in (0, 1)]
    refits = [len(run.history) for run in trained.refit_run.members]
    assert refits == [len(x.refit_run.history) for x in alone] and len(set(refits)) == 2
    found = trained.predict(sales)
    expected = np.mean([x.predict(sales)[DECILES] for x in alone], axis=0)
    np.testing.assert_allclose(found[DECILES], expected, rtol=1e-3)
    pd.testing.assert_frame_equal(jt.forecast.load(tmp_path).predict(sales), found)


@pytest.mark.parametrize("steps", [2, 25], ids=["briefly", "for good"])
def test_a_diverged_member_is_left_out_of_the_forecasts(steps):
    sales, options = weekly_sales(), LINEAR | {"head": "normal", "steps_per_epoch": steps}
    trained = jt.forecast.train(sales, ensemble=2, member_lr=[0.01, 1e30], **options)
    alone = jt.forecast.train(sales, lr=0.01, **options)
    pd.testing.assert_frame_equal(trained.sample(sales, 3), alone.sample(sales, 3), rtol=1e-3)
