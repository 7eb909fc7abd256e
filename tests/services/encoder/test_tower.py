"""The embedded encoder against transformers' whole model."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from enginebay.backends import start_engine
from enginebay.backends.shared.tensors import to_torch
from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import ModelSpec
from enginebay.common.engine.tensor import Tensor
from enginebay.common.engine.vision import EncodeRequest
from enginebay.common.errors import LoadError
from tests import tiny_models
from tests.services.encoder.support import FAMILIES, build_checkpoint, picture, reference_rows

# The second spans several of Qwen2.5-VL's windows; the third could be read as channels first.
IMAGES = [picture(0), picture(1, 200, 150), picture(2, 40, 3)]


async def load(folder, *options):
    spec = ModelSpec(model=str(folder), options=("task:encode_images", *options))
    return await start_engine(resolve(spec, "transformers"))


async def encode(engine, images):
    request = EncodeRequest([Tensor.from_numpy(np.asarray(image)) for image in images])
    return await engine.encode_images(request)


@pytest.mark.parametrize("family", FAMILIES)
async def test_equals_transformers_and_holds_only_the_tower(tmp_path, family):
    engine = await load(build_checkpoint(tmp_path, family))
    rows, grids = reference_rows(tmp_path, IMAGES)
    batched = await encode(engine, IMAGES)
    alone = [(await encode(engine, [image]))[0] for image in IMAGES]
    for results in (batched, alone):
        assert [result.grid for result in results] == grids
        actual = torch.cat([to_torch(result.rows) for result in results])
        torch.testing.assert_close(actual, rows, atol=1e-3, rtol=1e-3)
    weights = load_file(tmp_path / "model.safetensors")
    tower_bytes = sum(weight.nbytes for name, weight in weights.items() if "visual." in name)
    assert engine.info.memory == {"weights": tower_bytes}


async def test_processor_settings_apply(tmp_path):
    setting = 'mm_processor_kwargs:{"min_pixels": 784, "max_pixels": 3136}'
    engine = await load(build_checkpoint(tmp_path, "qwen2_vl"), setting)
    assert (await encode(engine, [picture(0, 200, 200)]))[0].grid == [1, 4, 4]


async def test_a_tower_that_does_not_match_its_weights_fails_the_load(tmp_path):
    build_checkpoint(tmp_path, "qwen2_vl")
    file = tmp_path / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    name = next(name for name in weights if name.endswith("merger.ln_q.weight"))
    save_file(weights | {f"{name}_scale": torch.ones(1)}, file)
    with pytest.raises(LoadError, match=r"unknown weight merger\.ln_q\.weight_scale"):
        await load(tmp_path)
    del weights[name]
    save_file(weights, file)
    with pytest.raises(LoadError, match=r"lacks weight merger\.ln_q\.weight"):
        await load(tmp_path)


async def test_another_family_is_pointed_to_sglang(tmp_path):
    with pytest.raises(LoadError, match="--engine sglang"):
        await load(tiny_models.build_text_model(tmp_path))
