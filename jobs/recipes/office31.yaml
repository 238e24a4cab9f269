# As is usual for Office-31, the score is on the unlabelled images that were adapted to.
data:
  source: data/office31/amazon.parquet
  target: data/office31/webcam.parquet
  audit: data/office31/webcam.parquet
