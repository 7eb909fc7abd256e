"""A Dia, the speech model of LocalAI's gallery, with random weights. It makes noise in a moment."""


def save_tiny_dia(folder):
    import transformers as hf

    hf.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    cross = {"cross_hidden_size": 16, "cross_head_dim": 8}
    cross |= {"cross_num_attention_heads": 2, "cross_num_key_value_heads": 2}
    config = hf.DiaConfig(
        encoder_config=hf.DiaEncoderConfig(**sizes),
        decoder_config=hf.DiaDecoderConfig(**sizes, **cross),
    )
    hf.DiaForConditionalGeneration(config).save_pretrained(folder)
    codec = hf.DacConfig(encoder_hidden_size=2, decoder_hidden_size=16, sampling_rate=44100)
    hf.DacModel(codec).save_pretrained(folder / "codec")
    features = hf.DiaFeatureExtractor(sampling_rate=44100)
    processor = hf.DiaProcessor(
        features, hf.DiaTokenizer(), hf.DacModel.from_pretrained(folder / "codec")
    )
    processor.save_pretrained(folder)
