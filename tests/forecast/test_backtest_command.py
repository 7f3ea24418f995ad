import pytest

from jaxtrain._cli._forecast import backtest


@pytest.mark.parametrize(
    "text", ["quantiles: [0.05, 0.95]", "quantiles: 0.05,0.95", '{"quantiles": [0.05, 0.95]}']
)
def test_a_config_file_may_list_the_quantiles(text, tmp_path):
    file = tmp_path / ("c.json" if text.startswith("{") else "c.yaml")
    file.write_text(text)
    arguments = ["sales.csv", "--horizon", "7", "--windows", "2", "--config", str(file)]
    assert backtest.make_context("backtest", arguments).params["quantiles"] == (0.05, 0.95)
