import torch
from safetensors.torch import load, load_file

from polydomain.models.tensor_files import encode_tensors
from tests.quick_jobs import are_tensors_equal


def test_safetensors_reads_every_type_and_layout(tmp_path):
    matrix = torch.arange(6.0).view(2, 3)
    tensors = {
        "flags": torch.tensor([True, False, True]),
        "scalar": torch.tensor(7),
        "empty": torch.empty(0, 3),
        "transposed": matrix.T,
        "alias": matrix,
        "strided": matrix[:1, 1],
        "channels_last": torch.rand(2, 3, 2, 2).to(memory_format=torch.channels_last),
        **{str(dtype): matrix.to(dtype) for dtype in (torch.half, torch.bfloat16, torch.double)},
    }
    content = b"".join(encode_tensors(tensors))
    (tmp_path / "file").write_bytes(content)
    for actual in (load(content), load_file(tmp_path / "file")):
        assert are_tensors_equal(actual, tensors)
        assert all(actual[name].dtype == tensor.dtype for name, tensor in tensors.items())
