# One labelled domain, and the other three mixed together with no tags.
data:
  source: data/pacs/photo.parquet
  target: &others
    - data/pacs/art_painting.parquet
    - data/pacs/cartoon.parquet
    - data/pacs/sketch.parquet
  audit: *others
model:
  backbone: resnet18.tv_in1k
  image_size: 128
