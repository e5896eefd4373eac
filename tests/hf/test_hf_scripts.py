"""The LoRA example and the Trainer's benchmark."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from harness import DEVICE, GPU, mamba3
from hf_models import counting, hf, text, tokenizer
from models import small

ROOT = Path(__file__).parents[2]
pytest.importorskip("accelerate")


@pytest.fixture
def lora(tmp_path, monkeypatch):
    pytest.importorskip("peft")
    small().save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")
    (tmp_path / "texts.txt").write_text("\n\n".join(text(counting(start, 9)) for start in range(4)))
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["lora.py", *arguments])
        runpy.run_path(str(ROOT / "examples/lora.py"), run_name="__main__")

    return run


def test_the_example_saves_a_model_that_has_learnt(lora):
    import peft

    lora("base", "texts.txt", "tuned", "--steps", "8", "--lr", "0.01", "--max-length", "8")
    tokens, load = torch.tensor([counting(1, 8)], device=DEVICE), mamba3.Mamba3LM.from_pretrained
    adapted = peft.PeftModel.from_pretrained(hf.Mamba3ForCausalLM.from_pretrained("base"), "tuned/adapter").to(DEVICE)
    before, after, unmerged = (
        model(tokens, labels=tokens).loss.item() for model in (load("base", DEVICE), load("tuned", DEVICE), adapted)
    )
    assert after < before - 0.3 and after == pytest.approx(unmerged, rel=0.02 if GPU else 1e-4)


def test_the_example_refuses_bad_input(lora, capsys):
    Path("empty.txt").write_text("\n")
    small(vocab_size=8).save_pretrained("narrow")
    for arguments, message in [
        ("base texts.txt base", "base is not an empty folder"),
        ("base absent.txt tuned", "cannot read absent.txt"),
        ("base empty.txt tuned", "has no text"),
        ("base texts.txt tuned --steps 0", "at least 1"),
        ("narrow texts.txt tuned", "name one with --tokenizer"),
        ("narrow texts.txt tuned --tokenizer base", "but the model has 8 tokens"),
    ]:
        with pytest.raises(SystemExit):
            lora(*arguments.split())
        assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(GPU, reason="with a GPU the benchmarks are run in full")
def test_the_benchmark_times_the_same_step_twice():
    command = [sys.executable, ROOT / "benchmarks/trainer.py", "--tiny", "--steps", "1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rows = [line.split("|") for line in result.stdout.splitlines()[4:]]
    assert len(rows) == 2 and all(float(row[4]) == pytest.approx(float(row[7]), rel=1e-3) for row in rows)
