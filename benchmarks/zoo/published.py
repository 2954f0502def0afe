"""Models that their publishers ship as ONNX."""

import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download

_MINILM = "Xenova/all-MiniLM-L6-v2"


def minilm(path: Path) -> None:
    shutil.copyfile(hf_hub_download(_MINILM, "onnx/model.onnx"), path)


def minilm_int8(path: Path) -> None:
    shutil.copyfile(hf_hub_download(_MINILM, "onnx/model_quantized.onnx"), path)


def piper(path: Path) -> None:
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copyfile(hf_hub_download("rhasspy/piper-voices", voice), path)
