"""`vllm serve` in a process of its own, on the CPU or on a GPU."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import mamba3
from engines import OPTIONS, TOLERANCE, expected, random_checkpoint

WORDS = [f"w{i}" for i in range(50)]


@contextmanager
def server(path):
    """Yields the port on which it listens."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", path, "--host=127.0.0.1", f"--port={port}"]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    with subprocess.Popen([*command, *flags], start_new_session=True) as process:
        try:
            deadline = time.monotonic() + 300
            while True:
                with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                    break
                assert process.poll() is None and time.monotonic() < deadline, "the server did not start"
                time.sleep(0.5)
            yield port
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_a_request_to_the_server(tmp_path):
    layer = {"d_state": 16, "headdim": 16, "is_mimo": True}
    path = random_checkpoint(tmp_path, through_transformers=True, vocab_size=len(WORDS), ssm_cfg=layer)
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, WORDS[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(path)

    request = {"prompt": "w3 w14 w15 w9", "max_tokens": 6, "temperature": 0, "logprobs": 0}
    with server(path) as port:
        connection = HTTPConnection("127.0.0.1", port, timeout=120)
        connection.request("POST", "/v1/completions", json.dumps(request), {"Content-Type": "application/json"})
        (choice,) = json.load(connection.getresponse())["choices"]
    tokens, exact = expected(mamba3.Mamba3LM.from_pretrained(path), [3, 14, 15, 9], 6)
    assert choice["text"].split() == [WORDS[token] for token in tokens]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(exact[range(6), tokens].tolist(), abs=TOLERANCE)
