"""Writes distilgpt2 as decoder.onnx and tokenizer.json into a folder. Needs the `bench` extra."""

import sys
from pathlib import Path

import torch
import transformers

MODEL = "distilbert/distilgpt2"


class LastLogits(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False)

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.model(input_ids, logits_to_keep=1).logits
        return logits


folder = Path(sys.argv[1])
transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
torch.onnx.export(
    LastLogits().eval(),
    (torch.ones(1, 8, dtype=torch.int64),),
    folder / "decoder.onnx",
    output_names=["logits"],
    dynamic_shapes=[{1: "length"}],
    external_data=False,
)
