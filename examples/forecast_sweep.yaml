# Two networks and two learning rates, each tested on the last two years of the CO2 series.
#     jaxtrain tasks run examples/forecast_sweep.yaml --experiment sweep
base:
  model:
    class: forecaster
    kwargs: {horizon: 52, season: 52, epochs: 10, refit: false}
  dataset:
    class: series
    kwargs: {data: ../jaxtrain/_demo/co2.csv, windows: 2}
  record: [predictions, forecast-metrics]
grid:
  model.kwargs.model: [dlinear, nbeats]
  model.kwargs.lr: [1e-3, 1e-2]
