"""Fine-tune a checkpoint with LoRA on a file with one text a line. Needs transformers, accelerate and peft.

python examples/lora.py state-spaces/mamba3-mimo-1.5b texts.txt tuned --tokenizer meta-llama/Llama-3.1-8B

The folder gets the merged model with its tokenizer, and the adapter alone in `adapter/`.
"""

import argparse
import os
from pathlib import Path
from typing import Any, cast

import torch
from kernels import get_kernel
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, DataCollatorWithFlattening, Trainer, TrainingArguments


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", help="a folder or a Hub id")
    parser.add_argument("texts", type=Path, help="a UTF-8 file")
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("--tokenizer", help="a folder or a Hub id; by default the checkpoint's own")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=8, help="texts a step, which are packed into one row")
    parser.add_argument(
        "--max-length", type=int, default=2048, help="a longer text is cut into pieces of this many tokens"
    )
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--lr", type=float, default=2e-4)
    args = parser.parse_args()
    if min(args.steps, args.batch, args.rank) < 1 or args.max_length < 2:
        parser.error("--steps, --batch and --rank must be at least 1, and --max-length at least 2")
    if args.out.exists() and (not args.out.is_dir() or any(args.out.iterdir())):
        parser.error(f"{args.out} is not an empty folder")
    try:
        lines = [line for line in args.texts.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.texts}: {error}")

    os.environ.setdefault("LOCAL_KERNELS", f"org/mamba3={Path(__file__).resolve().parents[1]}")
    hf = get_kernel("org/mamba3", version=1).hf
    hf.register()  # AutoTokenizer reads the model's config too
    source = args.tokenizer or args.checkpoint
    try:
        tokenizer = AutoTokenizer.from_pretrained(source)
    except (OSError, ValueError) as error:
        parser.error(f"could not load a tokenizer from {source}; name one with --tokenizer\n{error}")
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    texts = [tokenizer(line).input_ids + end for line in lines]
    rows = [
        {"input_ids": text[i : i + args.max_length]} for text in texts for i in range(0, len(text), args.max_length)
    ]
    if not rows:
        parser.error(f"{args.texts} has no text")

    on_gpu = torch.cuda.is_available()
    model = hf.Mamba3ForCausalLM.from_pretrained(args.checkpoint, dtype=torch.bfloat16 if on_gpu else torch.float32)
    if (largest := max(map(max, texts))) >= model.config.vocab_size:
        parser.error(f"{source} gives the id {largest}, but the model has {model.config.vocab_size} tokens")
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    lora = LoraConfig(task_type="CAUSAL_LM", r=args.rank, lora_alpha=2 * args.rank, target_modules="all-linear")
    model = cast(Any, get_peft_model(model, lora))
    arguments = TrainingArguments(
        str(args.out),
        max_steps=args.steps,
        per_device_train_batch_size=args.batch,
        learning_rate=args.lr,
        bf16=on_gpu,
        use_cpu=not on_gpu,
        logging_steps=max(args.steps // 20, 1),
        save_strategy="no",
        report_to="none",
    )
    Trainer(model, arguments, DataCollatorWithFlattening(), rows).train()

    model.save_pretrained(args.out / "adapter")
    model.merge_and_unload().save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)
    print(f"Saved to {args.out}")


if __name__ == "__main__":
    main()
