import pytest

from tests.checkpoints import SMOLLM
from tests.conformance.conftest import CONTEXT
from tests.conformance.reference import Reference
from tests.harness import Code, raw, refused

PROMPT = "Adapters differ. " * 40  # Long enough for a prefix cache to confuse them.
SCALES = {"pirate": 0.5, "poet": 1.5}


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """Two random adapters on disk, and PEFT's log-probabilities under each choice of them."""
    import peft
    import torch

    torch.manual_seed(0)
    folder, reference = tmp_path_factory.mktemp("adapters"), Reference(SMOLLM)
    targets = {"pirate": ["q_proj", "v_proj"], "poet": ["v_proj", "down_proj"]}
    configs = {
        name: peft.LoraConfig(r=4, lora_alpha=1, target_modules=modules, init_lora_weights=False)
        for name, modules in targets.items()
    }
    model = peft.get_peft_model(reference.model, configs["pirate"], "pirate")
    model.add_adapter("poet", configs["poet"])
    model.save_pretrained(folder)
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            for name, scale in SCALES.items():
                module.set_scale(name, scale)
    expected = {}
    for choice, active in {
        "": [*SCALES],
        "pirate": ["pirate"],
        "poet": ["poet"],
        "none": [],
    }.items():
        model.base_model.set_adapter(active)
        with torch.no_grad():
            expected[choice] = reference.logits(reference.encode(PROMPT), [0])[0].log_softmax(-1)
    return folder, expected


def test_adapters_apply_together_or_by_name_with_their_scales(load, adapters):
    folder, expected = adapters
    server = load(
        SMOLLM,
        MaxModelLen=CONTEXT,
        ModelPath=str(folder),
        LoraAdapters=list(SCALES),
        LoraScales=list(SCALES.values()),
    )
    for choice, row in expected.items():
        options = raw(PROMPT, Tokens=1, TopLogprobs=5, Metadata={"lora_adapter": choice})
        options.IgnoreEOS = True
        (entry,) = server.predict(options).logprobs
        found = [top["logprob"] for top in entry["top_logprobs"]]
        assert found == pytest.approx(row.topk(5).values.tolist(), abs=5e-3), choice
        others = [other for name, other in expected.items() if name != choice]
        assert all(found != pytest.approx(o.topk(5).values.tolist(), abs=5e-3) for o in others)
    with refused(Code.INVALID_ARGUMENT, "parrot", "pirate"):
        server.predict(raw(PROMPT, Metadata={"lora_adapter": "parrot"}))
