# Every setting is a default. Swap in usps, svhn or mnistm on either side.
data:
  source: data/digits/mnist-train.parquet
  target: data/digits/usps-train.parquet
  audit: data/digits/usps-test.parquet
