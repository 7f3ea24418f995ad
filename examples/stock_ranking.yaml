# Rank 88 US-listed stocks by their next five days' return, and retrain every half year.
# JAXTRAIN_DATA names the folder of benchmark data: see docs/benchmarks.md.
#     jaxtrain tasks run examples/stock_ranking.yaml --experiment stocks
base:
  model:
    class: ranker
    kwargs: {hidden: [32], epochs: 15}
  dataset:
    class: cross-section
    kwargs:
      data: $JAXTRAIN_DATA/series/stocknet
      price: Adj Close
      volume: Volume
      horizon: 5
      segments:
        train: [2012-12-01, 2014-12-31]
        valid: [2015-01-01, 2015-06-30]
        test: [2015-07-01, null]
  reweighter: {class: recency, kwargs: {half_life: 500}}
  record:
    - predictions
    - signal
    - {class: portfolio, kwargs: {top: 10, drop: 1}}
rolling: {step: 126, mode: expanding}
