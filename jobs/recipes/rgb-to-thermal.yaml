# Both cameras saw the same scenes, so the files must hold different frames.
# `python -m benchmarks.accuracy modalities` writes such a split.
data:
  source: benchmarks/results/data/msrs-rgb-early.parquet
  target: benchmarks/results/data/msrs-thermal-late.parquet
  audit: benchmarks/results/data/msrs-thermal-late.parquet
