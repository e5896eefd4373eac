"""Continue a prompt with a checkpoint and its tokenizer, printing the text as it comes. Needs transformers.

python examples/complete.py state-spaces/mamba3-mimo-1.5b "The capital of France is"
"""

import argparse
import os
from pathlib import Path

import torch
from kernels import get_kernel
from transformers import AutoTokenizer, TextStreamer

RELEASED, RELEASED_TOKENIZER = "state-spaces/mamba3-", "meta-llama/Llama-3.1-8B"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", help="a folder or a Hub id")
    parser.add_argument("prompt")
    parser.add_argument("--tokenizer", help="a folder or a Hub id; by default the checkpoint's own")
    parser.add_argument("--max-new-tokens", type=int, default=100)
    parser.add_argument("--temperature", type=float, default=0.0, help="0 is greedy")
    parser.add_argument("--top-p", type=float)
    args = parser.parse_args()

    source = args.tokenizer or (RELEASED_TOKENIZER if args.checkpoint.startswith(RELEASED) else args.checkpoint)
    try:
        tokenizer = AutoTokenizer.from_pretrained(source)
    except (OSError, ValueError) as error:
        parser.error(f"could not load a tokenizer from {source}; name one with --tokenizer\n{error}")

    os.environ.setdefault("LOCAL_KERNELS", f"org/mamba3={Path(__file__).resolve().parents[1]}")
    mamba3 = get_kernel("org/mamba3", version=1)
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model = mamba3.Mamba3LM.from_pretrained(args.checkpoint, device, dtype)
    model.generate(
        tokenizer(args.prompt, return_tensors="pt").input_ids,
        args.max_new_tokens,
        args.temperature,
        top_p=args.top_p,
        eos_token_id=tokenizer.eos_token_id,
        streamer=TextStreamer(tokenizer, skip_special_tokens=True),
    )


if __name__ == "__main__":
    main()
