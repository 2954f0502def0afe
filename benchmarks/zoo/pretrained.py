"""Models with trained weights from the Hugging Face hub."""

from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn

from benchmarks.zoo import inputs
from benchmarks.zoo.export import BATCH_AND_LENGTH, export, export_fields

_GPT2 = "distilbert/distilgpt2"


def resnet50(path: Path) -> None:
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    export_fields(model, path, inputs.images(2), ["logits"])


def dinov2(path: Path) -> None:
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    export_fields(model, path, inputs.images(2), ["last_hidden_state"])


def distilgpt2(path: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(_GPT2, use_cache=False)
    export_fields(model, path, inputs.gpt2_tokens(2, 64), ["logits"], BATCH_AND_LENGTH)


def whisper_encoder(path: Path) -> None:
    model = transformers.AutoModel.from_pretrained("openai/whisper-tiny").encoder
    export_fields(model, path, inputs.spectrograms(2), ["last_hidden_state"])


def bert_base(path: Path) -> None:
    model = transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased")
    outputs = ["last_hidden_state", "pooler_output"]
    export_fields(model, path, inputs.bert_tokens(2, 32), outputs, BATCH_AND_LENGTH)


def vit(path: Path) -> None:
    name = "google/vit-base-patch16-224"
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    export_fields(model, path, inputs.images(2), ["logits"])


def _timm_name(key: str) -> str:
    """What timm calls the tensor that the ResNet of `transformers` calls `key`."""
    *place, layer, tensor = key.split(".")
    convolution = layer == "convolution"
    kind = "conv" if convolution else "bn"
    if place[0] == "embedder":
        return f"{kind}1.{tensor}"
    _, _, stage, _, block, *part = place
    if part == ["shortcut"]:
        module = f"downsample.{0 if convolution else 1}"
    else:
        module = f"{kind}{int(part[1]) + 1}"
    return f"layer{int(stage) + 1}.{block}.{module}.{tensor}"


def detr(path: Path) -> None:
    """DETR's own backbone class needs timm and torchvision, so an equal ResNet-50 stands in."""
    name = "facebook/detr-resnet-50"
    config = transformers.AutoConfig.from_pretrained(name)
    config.backbone_config = transformers.ResNetConfig()
    model = transformers.AutoModelForObjectDetection.from_pretrained(name, config=config)
    stored = load_file(hf_hub_download(name, "model.safetensors"))
    backbone = model.model.backbone.model
    prefix = "model.backbone.conv_encoder.model."
    backbone.load_state_dict(
        {key: stored[prefix + _timm_name(key)] for key in backbone.state_dict()}
    )
    export_fields(model, path, inputs.images(2, inputs.DETR_SIDE), ["logits", "pred_boxes"])


def wav2vec2(path: Path) -> None:
    model = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    export_fields(model, path, inputs.waveforms(2, 16_000), ["logits"], BATCH_AND_LENGTH)


class _DecodingStep(nn.Module):
    """A decoder whose key-value cache comes in and goes out as plain tensors."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        positions = torch.full_like(input_ids, past[0].shape[2])
        result = self.model(input_ids, past_key_values=cache, position_ids=positions)
        layers = result.past_key_values.layers
        return result.logits, *(part for held in layers for part in (held.keys, held.values))


def distilgpt2_step(path: Path) -> None:
    step = _DecodingStep(transformers.AutoModelForCausalLM.from_pretrained(_GPT2))
    example = inputs.gpt2_step(2, 16)
    past = list(example)[1:]
    outputs = ["logits", *(name.replace("past", "present") for name in past)]
    export(step, path, example, outputs, [{0: "batch"}, *({0: "batch", 2: "past"} for _ in past)])
