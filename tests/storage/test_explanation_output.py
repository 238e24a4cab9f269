from pathlib import Path

import polydomain
from polydomain import storage
from tests.shapes import write_shapes

MODEL = Path(__file__).parents[1] / "models" / "format-1"


def test_explain_replaces_its_earlier_output_in_a_bucket(bucket, tmp_path):
    for count in (2, 1):
        data = write_shapes(tmp_path / "data.parquet", ["paper"], count)
        polydomain.explain(MODEL, data, f"{bucket}/out")
    heatmap_name = "000000-paper_0_png.heatmap.png"
    assert storage.list_files(f"{bucket}/out") == [heatmap_name, "regions.csv"]
    assert storage.read_bytes(f"{bucket}/out/{heatmap_name}").startswith(b"\x89PNG")
