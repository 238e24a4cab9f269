# USPS to MNIST on a short schedule.
data:
  source: data/digits/usps-train.parquet
  target: data/digits/mnist-train.parquet
  audit: data/digits/mnist-test.parquet
pretrain:
  steps: 350
  batch_size: 64
adapt:
  steps: 150
  batch_size: 96
