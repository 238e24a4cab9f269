# The digits protocol of Tzeng et al. (2017). `python -m benchmarks.accuracy paper` writes its
# samples of 2,000 MNIST and 1,800 USPS images.
data:
  source: benchmarks/results/data/mnist-2000-0.parquet
  target: benchmarks/results/data/usps-1800-0.parquet
  audit: benchmarks/results/data/usps-1800-0.parquet
  holdout: 0
model:
  backbone: lenet
augment:
  strength: 0
pretrain:
  steps: 600
  batch_size: 128
  learning_rate: 0.001
  label_smoothing: 0
adapt:
  method: adda
  steps: 2000
  batch_size: 128
  learning_rate: 0.0002
  checks: false
discovery:
  mode: "off"
