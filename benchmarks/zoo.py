"""Export models as transformers, timm and diffusers ship them, to `.pt2` and `.onnx` files in a folder.

Each is the library's own class, with few layers, small inputs and seeded random weights. Two are pretrained, and are
downloaded from Hugging Face. `index.json` lists the files. Those that exist are not exported again.
This needs PyTorch, torchvision, those three libraries, onnxscript and onnxruntime, and no specmgr.
"""

import argparse
import json
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

Example = tuple[nn.Module, dict[str, Any]]
"""A model, and the keyword arguments of a call to it."""

FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True, kw_only=True)
class Model:
    library: str
    domain: str
    build: Callable[[], Example] | None = None
    download: tuple[str, str] | None = None
    """The repository and the path of an ONNX file that is published as such."""
    type: str = "f32"
    exporter: str = "pt2"
    """`pt2`, or one of PyTorch's two exporters for ONNX: `dynamo` or `torchscript`."""
    opset: int = 18
    quantization: str | None = None
    """ONNX Runtime's `dynamic` or `qdq`."""
    pretrained: bool = False
    inputs: tuple[str, ...] = ()
    """The `--input` values that a model with dynamic dimensions needs."""

    @property
    def suffix(self) -> str:
        return ".pt2" if self.exporter == "pt2" and not self.download else ".onnx"


def randomized(model: nn.Module) -> nn.Module:
    """Add noise to parameters that start as a constant. A bias or a scale of zero would hide a wrong layer."""
    for parameter in model.parameters():
        if parameter.min() == parameter.max():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def transformer(name: str, inputs: Callable[[], dict[str, Any]], **config: Any) -> Callable[[], Example]:
    def build() -> Example:
        import transformers

        kind = getattr(transformers, name)
        return randomized(kind(kind.config_class(**config))), inputs()

    return build


def image_model(
    name: str, size: int, pretrained: bool = False, blocks: int = 0, **config: Any
) -> Callable[[], Example]:
    def build() -> Example:
        import timm

        if pretrained:
            return timm.create_model(name, pretrained=True), {"x": torch.randn(1, 3, size, size)}
        model = randomized(timm.create_model(name, num_classes=100, **config))
        if blocks:  # Some architectures have no setting for their depth.
            model.blocks = model.blocks[:blocks]
        # With its initial statistics, a batch norm lets activations vanish or overflow.
        torch.optim.swa_utils.update_bn([torch.randn(16, 3, size, size)], model)
        return model, {"x": torch.randn(1, 3, size, size)}

    return build


def diffuser(name: str, inputs: Callable[[], dict[str, Any]], **config: Any) -> Callable[[], Example]:
    def build() -> Example:
        import diffusers

        return randomized(getattr(diffusers, name)(**config)), inputs()

    return build


def ids(length: int = 32) -> Tensor:
    return torch.randint(3, 1000, (1, length))


def text() -> dict[str, Any]:
    return {"input_ids": ids(), "attention_mask": (torch.arange(32) < 28).long()[None]}


def prompt() -> dict[str, Any]:
    return {"input_ids": ids(), "use_cache": False}


def translation() -> dict[str, Any]:
    return {**prompt(), "decoder_input_ids": ids(16)}


def pixels() -> dict[str, Any]:
    return {"pixel_values": torch.randn(1, 3, 64, 64)}


def waveform() -> dict[str, Any]:
    return {"input_values": torch.randn(1, 4000)}


def mel() -> dict[str, Any]:
    return {"input_features": torch.randn(1, 80, 128), "decoder_input_ids": ids(16), "use_cache": False}


def noisy_latents() -> dict[str, Any]:
    sample, states = torch.randn(1, 4, 16, 16), torch.randn(1, 16, 64)
    return {"sample": sample, "timestep": torch.tensor([10]), "encoder_hidden_states": states}


def labelled_latents() -> dict[str, Any]:
    states = torch.randn(1, 4, 16, 16)
    return {"hidden_states": states, "timestep": torch.tensor([10]), "class_labels": torch.tensor([7])}


LAYERS = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "initializer_range": 0.08,
}
TEXT = {**LAYERS, "vocab_size": 1000}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 32}
PATCHES = {**LAYERS, "image_size": 64, "patch_size": 16}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

BERT = transformer("BertModel", text, **TEXT)
ROBERTA = transformer("RobertaForMaskedLM", text, **TEXT)
DISTILBERT = transformer(
    "DistilBertForSequenceClassification",
    text,
    vocab_size=1000,
    dim=128,
    hidden_dim=256,
    n_heads=4,
    n_layers=2,
)
GPT2 = transformer("GPT2LMHeadModel", prompt, vocab_size=1000, n_embd=128, n_head=4, n_layer=2, **TOKENS)
LLAMA = transformer("LlamaForCausalLM", prompt, **DECODER)
QWEN3 = transformer("Qwen3ForCausalLM", prompt, **DECODER)
T5 = transformer(
    "T5ForConditionalGeneration",
    translation,
    vocab_size=1000,
    d_model=128,
    d_kv=32,
    d_ff=256,
    num_layers=1,
    num_heads=4,
)
CLIP = transformer("CLIPVisionModel", pixels, **PATCHES)
DINOV2 = transformer("Dinov2Model", pixels, **PATCHES)
SEGFORMER = transformer(
    "SegformerForSemanticSegmentation",
    pixels,
    num_encoder_blocks=2,
    depths=[1, 1],
    sr_ratios=[4, 2],
    hidden_sizes=[32, 64],
    patch_sizes=[7, 3],
    strides=[4, 2],
    num_attention_heads=[1, 2],
    mlp_ratios=[4, 4],
    decoder_hidden_size=64,
    initializer_range=0.08,
)
WHISPER = transformer(
    "WhisperForConditionalGeneration",
    mel,
    vocab_size=1000,
    d_model=128,
    encoder_layers=1,
    decoder_layers=1,
    encoder_attention_heads=4,
    decoder_attention_heads=4,
    encoder_ffn_dim=256,
    decoder_ffn_dim=256,
    max_source_positions=64,
    init_std=0.08,
    decoder_start_token_id=1,
    **TOKENS,
)
SPEECH = {**LAYERS, "conv_dim": [32, 32, 32], "conv_kernel": [10, 3, 3], "conv_stride": [5, 4, 4]}
WAV2VEC2 = transformer("Wav2Vec2ForCTC", waveform, **SPEECH)
AST = transformer(
    "ASTForAudioClassification",
    lambda: {"input_values": torch.randn(1, 64, 64)},
    **LAYERS,
    max_length=64,
    num_mel_bins=64,
    num_labels=50,
)

RESNET18 = image_model("resnet18.a1_in1k", 96, pretrained=True)
RESNET10 = image_model("resnet10t", 64)
VIT = image_model("vit_tiny_patch16_224", 64, img_size=64, depth=2)
SWIN = image_model(
    "swin_tiny_patch4_window7_224", 56, img_size=56, embed_dim=32, depths=(2, 1), num_heads=(2, 4)
)
CONVNEXT = image_model("convnext_atto", 64, depths=(1, 1, 1, 1))
EFFICIENTNET = image_model("test_efficientnet", 64)
MOBILENET = image_model("mobilenetv3_small_050", 64)
MIXER = image_model("mixer_s16_224", 64, blocks=2, img_size=64)

UNET = diffuser(
    "UNet2DConditionModel",
    noisy_latents,
    block_out_channels=(32, 64),
    layers_per_block=1,
    down_block_types=("DownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "UpBlock2D"),
    cross_attention_dim=64,
    attention_head_dim=2,
    norm_num_groups=8,
)
VAE = diffuser(
    "AutoencoderKL",
    lambda: {"sample": torch.randn(1, 3, 16, 16)},
    block_out_channels=(32,),
    norm_num_groups=8,
)
DIT = diffuser(
    "DiTTransformer2DModel",
    labelled_latents,
    num_attention_heads=4,
    attention_head_dim=32,
    num_layers=2,
    sample_size=16,
)

MODELS = {
    "bert": Model(library="transformers", domain="text", build=BERT),
    "gpt2": Model(library="transformers", domain="text", build=GPT2, type="f16"),
    "llama": Model(library="transformers", domain="text", build=LLAMA, type="bf16"),
    "t5": Model(library="transformers", domain="text", build=T5),
    "qwen3": Model(library="transformers", domain="text", build=QWEN3, exporter="dynamo", opset=23),
    "roberta": Model(library="transformers", domain="text", build=ROBERTA, exporter="dynamo", type="f16"),
    "distilbert": Model(
        library="transformers", domain="text", build=DISTILBERT, exporter="dynamo", quantization="dynamic"
    ),
    "minilm": Model(
        library="transformers",
        domain="text",
        download=("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        pretrained=True,
        inputs=("1x32xi64", "1x32xi64", "1x32xi64"),
    ),
    "clip": Model(library="transformers", domain="vision", build=CLIP, type="f16"),
    "dinov2": Model(library="transformers", domain="vision", build=DINOV2, exporter="dynamo"),
    "segformer": Model(library="transformers", domain="vision", build=SEGFORMER),
    "resnet18": Model(library="timm", domain="vision", build=RESNET18, type="f16", pretrained=True),
    "resnet10": Model(
        library="timm", domain="vision", build=RESNET10, exporter="torchscript", quantization="qdq"
    ),
    "vit": Model(library="timm", domain="vision", build=VIT, type="bf16"),
    "swin": Model(library="timm", domain="vision", build=SWIN),
    "convnext": Model(library="timm", domain="vision", build=CONVNEXT, type="f16"),
    "efficientnet": Model(library="timm", domain="vision", build=EFFICIENTNET),
    "mobilenetv3": Model(library="timm", domain="vision", build=MOBILENET, exporter="torchscript", opset=13),
    "mixer": Model(library="timm", domain="vision", build=MIXER, exporter="torchscript", quantization="qdq"),
    "whisper": Model(library="transformers", domain="audio", build=WHISPER, type="f16"),
    "wav2vec2": Model(library="transformers", domain="audio", build=WAV2VEC2),
    "ast": Model(library="transformers", domain="audio", build=AST, exporter="dynamo"),
    "unet": Model(library="diffusers", domain="diffusion", build=UNET, type="f16"),
    "vae": Model(library="diffusers", domain="diffusion", build=VAE, exporter="dynamo"),
    "dit": Model(library="diffusers", domain="diffusion", build=DIT, type="bf16"),
}


def export(model: Model, path: Path) -> None:
    if model.download:
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(*model.download), path)
        return
    torch.manual_seed(0)
    module, inputs = model.build()
    module = module.eval().to(FLOATS[model.type])
    for name, value in inputs.items():
        if isinstance(value, Tensor) and value.is_floating_point():
            inputs[name] = value.to(FLOATS[model.type])
    if model.exporter == "pt2":
        torch.export.save(torch.export.export(module, (), inputs), path)
        return
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    torch.onnx.export(
        module,
        (),
        path,
        kwargs=inputs,
        input_names=list(tensors),
        opset_version=model.opset,
        dynamo=model.exporter == "dynamo",
        external_data=False,
        verbose=False,
    )
    if model.quantization:
        quantize(path, model.quantization, tensors)


def quantize(path: Path, how: str, inputs: dict[str, Tensor]) -> None:
    """Quantize a file to int8 in place, as ONNX Runtime's manual says to."""
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        batches = iter([{name: value.numpy() for name, value in inputs.items()}])

        def get_next(self) -> dict[str, Any] | None:
            return next(self.batches, None)

    prepared = path.with_name("prepared.onnx")
    quantization.quant_pre_process(path, prepared, skip_symbolic_shape=True)
    if how == "dynamic":
        quantization.quantize_dynamic(prepared, path)
    else:
        quantization.quantize_static(prepared, path, Calibration(), quant_format=quantization.QuantFormat.QDQ)


def write_index(folder: Path) -> None:
    index = {
        name: {
            "file": name + model.suffix,
            "library": model.library,
            "domain": model.domain,
            "type": "int8" if model.quantization else model.type,
            "quantization": model.quantization,
            "pretrained": model.pretrained,
            "inputs": model.inputs,
        }
        for name, model in MODELS.items()
        if (folder / (name + model.suffix)).exists()
    }
    (folder / "index.json").write_text(json.dumps(index, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all of {', '.join(MODELS)}")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in MODELS]:
        parser.error(f"there is no model '{unknown[0]}'; choose from {', '.join(MODELS)}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in arguments.names or MODELS:
        path = arguments.folder / (name + MODELS[name].suffix)
        if not path.exists():
            # The file gets its name only once it is whole, since a later run would skip it.
            with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch, torch.no_grad():
                try:
                    export(MODELS[name], draft := Path(scratch) / path.name)
                    print(draft.rename(path), flush=True)
                except Exception:
                    traceback.print_exc()
                    failed.append(name)
        write_index(arguments.folder)
    if failed:
        sys.exit(f"could not export {', '.join(failed)}")


if __name__ == "__main__":
    main()
