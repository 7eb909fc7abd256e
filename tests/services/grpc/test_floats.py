import numpy as np
import pytest

from enginebay.common.engine.tensor import Tensor
from enginebay.services.grpc.floats import merge_floats
from enginebay.services.localai import backend_pb2 as pb


@pytest.mark.parametrize("shape", [(0,), (31,), (32,), (3, 4096)])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_merging_equals_assigning(shape, dtype):
    values = np.random.default_rng(0).normal(size=shape).astype(dtype)
    message = pb.EmbeddingResult(dim=7)
    merge_floats(message, "embeddings", Tensor.from_numpy(values))
    assert message == pb.EmbeddingResult(dim=7, embeddings=values.flatten().tolist())
