"""The examples and the model's benchmarks, run as their users run them."""

import json
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from harness import DEVICE, GPU, mamba3
from models import FIXTURES, ids, small

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_demo_trains_saves_and_samples(example, tmp_path):
    output = example("demo.py", "--steps", 16, "--save", tmp_path)
    losses = next(line for line in output.splitlines() if line.startswith("Loss")).partition(": ")[2].split(" -> ")
    assert float(losses[-1]) < float(losses[0]) - 1
    assert len(output.partition("The value of the ")[2]) > 200
    assert mamba3.Mamba3LM.from_pretrained(tmp_path).config.vocab_size == 256


def test_complete_streams_the_prompt_and_its_continuation(example, monkeypatch):
    """A stand-in for transformers takes bytes for tokens, and prints their ids."""

    class Tokenizer:
        eos_token_id = None

        def __call__(self, text, return_tensors):
            return SimpleNamespace(input_ids=torch.tensor([list(text.encode())]))

    streamer = SimpleNamespace(put=lambda tokens: print(*tokens.flatten().tolist()), end=print)
    stand_in = SimpleNamespace(
        AutoTokenizer=SimpleNamespace(from_pretrained=lambda name: Tokenizer()),
        TextStreamer=lambda tokenizer, skip_special_tokens: streamer,
    )
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", stand_in)
        output = example("complete.py", FIXTURES / "lm_mimo", "Hello", "--max-new-tokens", 6)
    model = mamba3.Mamba3LM.from_pretrained(FIXTURES / "lm_mimo", DEVICE, None if GPU else torch.float32)
    assert list(map(int, output.split())) == model.generate([list(b"Hello")], 6)[0].tolist()


def test_continuous_batching_answers_as_generate_does(example, monkeypatch):
    assert example("continuous_batching.py", "--requests", 3, "--slots", 2).count(" -> ") == 3
    script, model = runpy.run_path(str(ROOT / "examples/continuous_batching.py")), small()
    sizes = [(4, 6), (1, 1), (9, 3), (2, 8), (5, 1), (3, 4)]
    requests = [script["Request"](ids(length, seed=length).tolist(), wanted) for length, wanted in sizes]
    assert len(list(script["serve"](model, requests, 3))) == len(sizes)
    for request in requests:
        assert request.prompt + request.answer == model.generate([request.prompt], request.wanted)[0].tolist()


@pytest.mark.slow
@pytest.mark.skipif(GPU, reason="with a GPU the benchmarks are run in full")
@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("generate.py --kernels --batches 2", "| 2 | bfloat16 | yes |"),
        ("convergence.py", "agree within the noise"),
    ],
)
def test_benchmarks(command, expected):
    name, *arguments = command.split()
    result = subprocess.run([sys.executable, ROOT / "benchmarks" / name, "--tiny", *arguments], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    assert expected in result.stdout.decode()


@pytest.mark.slow
@pytest.mark.skipif(GPU, reason="with a GPU the benchmarks are run in full")
def test_the_training_benchmark_writes_what_the_plot_draws(tmp_path):
    def run(name, *arguments):
        result = subprocess.run([sys.executable, ROOT / "benchmarks" / name, *arguments], capture_output=True)
        assert result.returncode == 0, result.stderr.decode()
        return result.stdout.decode()

    results, image = tmp_path / "train.jsonl", tmp_path / "train.svg"
    rows = ["siso", "mimo+autocast+packed+norm", "llama"]
    assert "| llama |" in run("train.py", "--tiny", *rows, "--out", results)
    assert [json.loads(line)["row"] for line in results.read_text().splitlines()] == rows
    run("plot.py", results, image, "--note", "A remark")
    drawn = image.read_text(encoding="utf-8")
    assert "SISO, this package" in drawn and "A remark" in drawn and "MIMO" not in drawn


def test_the_demo_leaves_another_model_alone(example, tmp_path, capsys):
    small().save_pretrained(tmp_path)
    with pytest.raises(SystemExit):
        example("demo.py", "--steps", 1, "--save", tmp_path)
    assert "holds another model" in capsys.readouterr().err
    assert mamba3.Mamba3LM.from_pretrained(tmp_path).config == small().config
