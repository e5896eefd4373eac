"""lm-evaluation-harness on tasks in local files."""

import json

import pytest
import torch

from harness import DEVICE
from hf_models import WORDS, counting, hf, text, tokenizer, twin
from models import small

PROMPTS = [counting(0, 5), counting(7, 2), counting(3, 8)]
CHOICES = [[9, 4], [17]]


@pytest.mark.filterwarnings("ignore:mamba3 falls back")
@torch.no_grad()
def test_likelihoods_and_generated_answers(tmp_path, monkeypatch):
    lm_eval, datasets = pytest.importorskip("lm_eval"), pytest.importorskip("datasets")
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    plain = small(vocab_size=len(WORDS))
    model = twin(plain)
    model.generation_config.eos_token_id = 1
    model.save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    answers = [
        row[len(p) :].tolist() for p, row in zip(PROMPTS, plain.generate(PROMPTS, 3, eos_token_id=1), strict=True)
    ]
    rows = [{"prompt": text(p), "answer": text(t for t in a if t > 2)} for p, a in zip(PROMPTS, answers, strict=True)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}}}
    data |= {"test_split": "test", "doc_to_text": "prompt"}
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": list(map(text, CHOICES)), "doc_to_target": 0},
        "answer": {
            "output_type": "generate_until",
            "doc_to_target": "answer",
            "generation_kwargs": {"max_gen_toks": 3, "until": ["<end>"]},
        },
    }
    (tmp_path / "tasks").mkdir()
    for name, task in tasks.items():  # JSON is YAML
        (tmp_path / "tasks" / f"{name}.yaml").write_text(json.dumps({"task": name} | data | task))

    hf.register()
    results = lm_eval.simple_evaluate(
        model="hf",
        model_args={"pretrained": str(tmp_path / "model")},
        tasks=list(tasks),
        task_manager=TaskManager(include_path=str(tmp_path / "tasks"), include_defaults=False),
        batch_size=3,
        device=DEVICE,
        bootstrap_iters=0,
    )
    assert results["results"]["answer"]["exact_match,none"] == 1
    for sample, prompt in zip(results["samples"]["choose"], PROMPTS, strict=True):
        for (got, _), choice in zip(sample["filtered_resps"], CHOICES, strict=True):
            logits = plain(torch.tensor([prompt + choice], device=DEVICE)).logits[0, len(prompt) - 1 : -1]
            assert got == pytest.approx(logits.log_softmax(1)[range(len(choice)), choice].sum().item(), rel=1e-4)
