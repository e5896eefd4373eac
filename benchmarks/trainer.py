"""A step of transformers' Trainer on `mamba3.hf`, beside the same step of a bare Mamba3LM, for the 1.5B shape.

Both run forward, loss, backward, clipping and fused AdamW on the same bfloat16 weights. Needs accelerate.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

from harness import meters
from harness.package import DEVICE, load_package

FULL = {"d_model": 2048, "n_layer": 24, "d_intermediate": 4096, "vocab_size": 128_256}
MIMO = {"d_intermediate": 3824, "ssm_cfg": {"is_mimo": True}}
TINY = {"d_model": 64, "n_layer": 2, "d_intermediate": 128, "vocab_size": 512}
B = 4
WARM_UP = 2  # steps, in which the optimizer and the allocator take their memory
RATE = 0.0  # the work is the same at any rate, and at this one every step must have the same loss


class Clock(transformers.TrainerCallback):
    """The mean time of the steps after the warm-up. It waits for the GPU only before and after them."""

    def __init__(self, steps: int) -> None:
        self.steps, self.ended, self.start, self.ms = steps, 0, 0.0, 0.0

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.ended += 1
        if self.ended in (WARM_UP, WARM_UP + self.steps):
            meters.synchronize(DEVICE)
            now = time.perf_counter()
            self.start, self.ms = now, (now - self.start) / self.steps * 1e3


def bare(model: Any, batch: dict[str, torch.Tensor], clock: Clock) -> float:
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    for _ in range(WARM_UP + clock.steps):
        loss = model(**batch, labels=batch["input_ids"]).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        model.zero_grad()
        clock.on_step_end()
    return loss.item()


def with_trainer(model: Any, rows: list[dict[str, Any]], collator: Any, clock: Clock) -> float:
    steps = WARM_UP + clock.steps
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=len(rows),
            train_sampling_strategy="sequential",
            optim="adamw_torch_fused",
            learning_rate=RATE,
            bf16=True,
            use_cpu=DEVICE.type == "cpu",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, collator, rows * steps, callbacks=[clock])
        trainer.remove_callback(transformers.PrinterCallback)
        loss = trainer.train().training_loss
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    trainer.optimizer.state.clear()  # type: ignore[union-attr]
    return loss


def cells(run: Callable[[Clock], float], steps: int) -> tuple[float, str]:
    """The time of a step, and that with the peak memory and the loss."""
    clock, losses = Clock(steps), []
    if DEVICE.type == "cuda":
        weights = torch.cuda.memory_allocated() / 2**20
        memory = f"{(weights + meters.peak_mib(lambda: losses.append(run(clock)))) / 1024:.1f}"
    else:
        memory, losses = "", [run(clock)]
    return clock.ms, f"{clock.ms:.1f} | {memory} | {losses[0]:.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a shrunken model; needs no GPU")
    parser.add_argument("--mimo", action="store_true", help="the MIMO shape in place of the SISO one")
    parser.add_argument("--steps", type=int, default=5, help="how many are timed")
    args = parser.parse_args()
    on_gpu = DEVICE.type == "cuda"
    if not (on_gpu or args.tiny):
        parser.error("there is no GPU; --tiny runs without one")
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")

    torch.manual_seed(0)
    mamba3, S = load_package(), 32 if args.tiny else 2048
    entries = FULL | (MIMO if args.mimo else {}) | (TINY if args.tiny else {})
    backend = "cuda" if on_gpu else "portable"
    plain = mamba3.Mamba3LM(mamba3.Mamba3Config(**entries), DEVICE, torch.bfloat16, backend=backend)
    with torch.device("meta"):
        model = mamba3.hf.Mamba3ForCausalLM(mamba3.hf.Mamba3Config(**entries), backend)
    model.load_state_dict(plain.state_dict(keep_vars=True), assign=True)

    tokens = torch.randint(plain.config.vocab_size, (B, S))
    lengths = [S // 2, S // 4, 3 * S // 16, S // 16] * B
    offsets = torch.tensor([0, *lengths]).cumsum(0).int()
    full = [{"input_ids": row, "attention_mask": torch.ones_like(row), "labels": row} for row in tokens]
    packed = [{"input_ids": piece.tolist()} for piece in tokens.flatten().split(lengths)]
    cases = {
        f"{B} rows": ({"input_ids": tokens}, full, transformers.default_data_collator),
        f"{len(lengths)} texts, packed": (
            {"input_ids": tokens.view(1, -1), "cu_seqlens": offsets},
            packed,
            transformers.DataCollatorWithFlattening(),
        ),
    }
    card = torch.cuda.get_device_name() if on_gpu else "CPU"
    print(f"{card}; transformers {transformers.__version__}; {B * S:,} tokens a step\n")
    print("| Batch | Bare, ms | GiB | Loss | Trainer, ms | GiB | Loss | Trainer / bare |")
    print("|---" * 8 + "|")
    for name, (batch, rows, collator) in cases.items():
        bare_ms, first = cells(partial(bare, plain, {key: x.to(DEVICE) for key, x in batch.items()}), args.steps)
        trainer_ms, second = cells(partial(with_trainer, model, rows, collator), args.steps)
        print(f"| {name} | {first} | {second} | {trainer_ms / bare_ms:.3f} |", flush=True)


if __name__ == "__main__":
    main()
