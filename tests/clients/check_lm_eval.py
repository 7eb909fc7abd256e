"""lm-eval scores a task through the server as it does with the model in its own process."""

import json

import numpy as np

from tests.checkpoints import GRANITE

QUESTIONS = [
    ("The capital of France is", ["Rome", "Paris", "Oslo"], 1),
    ("Two plus two equals", ["four", "five", "twenty-two"], 0),
    ("Water freezes at zero degrees", ["Kelvin", "north", "Celsius"], 2),
    ("The largest planet in the solar system is", ["Mars", "Jupiter", "the Moon"], 1),
    ("The capital of Japan is", ["東京 (Tokyo)", "São Paulo", "Zürich"], 0),
    ("A baby cat is called a", ["puppy", "calf", "kitten"], 2),
]


def evaluate(task, backend, **arguments):
    """The accuracy, and each choice's log-likelihood."""
    import lm_eval
    from lm_eval.tasks import TaskManager

    results = lm_eval.simple_evaluate(
        backend, arguments, [task], task_manager=TaskManager(include_defaults=False), device="cpu"
    )
    samples = sorted(results["samples"]["quiz"], key=lambda sample: sample["doc_id"])
    scores = [[score for score, _ in sample["filtered_resps"]] for sample in samples]
    return results["results"]["quiz"]["acc,none"], np.array(scores)


def test_local_completions_agrees_with_hf(url, tmp_path):
    rows = [dict(zip(("text", "choices", "label"), row, strict=True)) for row in QUESTIONS]
    (tmp_path / "quiz.json").write_text(json.dumps(rows))
    files = {"data_files": {"test": str(tmp_path / "quiz.json")}, "cache_dir": str(tmp_path)}
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": files,
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    ours = evaluate(
        dict(task), "local-completions", model=GRANITE, base_url=f"{url}/v1/completions"
    )
    theirs = evaluate(dict(task), "hf", pretrained=GRANITE, dtype="float32")
    assert ours[0] == theirs[0]
    assert ours[1].argmax(1).tolist() == theirs[1].argmax(1).tolist()
    np.testing.assert_allclose(ours[1], theirs[1], atol=0.05)
