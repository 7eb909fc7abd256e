import io
import json
import zipfile

from tokenizers import Tokenizer

from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import ModelSpec
from enginebay.services.router.tokenizer_bundle import zip_tokenizer
from tests.gguf_files import byte_vocabulary, write_llama


def test_a_gguf_file_gives_the_files_of_a_checkpoint(tmp_path):
    config = resolve(ModelSpec(model=str(write_llama(tmp_path / "model.gguf"))), "transformers")
    archive = zipfile.ZipFile(io.BytesIO(zip_tokenizer(config)))
    tokenizer = Tokenizer.from_buffer(archive.read("tokenizer.json"))
    assert tokenizer.encode(" a<|im_end|>").ids == [258, 256]
    settings = json.loads(archive.read("tokenizer_config.json"))
    assert settings["chat_template"] == byte_vocabulary()["tokenizer.chat_template"]
    assert settings["eos_token"] == "<|im_end|>"
    assert json.loads(archive.read("config.json"))["eos_token_id"] == [256]
