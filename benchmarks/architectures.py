"""The models of `models.py`, in PyTorch, with random weights. Nothing is downloaded."""

import itertools
from collections.abc import Callable

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

Example = tuple[nn.Module, tuple[Tensor, ...]]


class Output(nn.Module):
    """A model of the `transformers` library that returns one of its outputs as a plain tensor."""

    def __init__(self, model: nn.Module, name: str) -> None:
        super().__init__()
        self.model, self.name = model, name

    def forward(self, *inputs: Tensor) -> Tensor:
        return getattr(self.model(*inputs), self.name)


class RmsNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.gain * (wide * wide.square().mean(-1, keepdim=True).add(1e-5).rsqrt()).to(x.dtype)


class LlamaLayer(nn.Module):
    """The layer of Llama 3 8B: 32 heads that share 8 of keys and values, rotary positions, and SwiGLU."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = RmsNorm(4096), RmsNorm(4096)
        self.query, self.key, self.value, self.out = (_linear(4096, n) for n in (4096, 1024, 1024, 4096))
        self.gate, self.up, self.down = _linear(4096, 14336), _linear(4096, 14336), _linear(14336, 4096)

    def forward(self, x: Tensor, rotation: tuple[Tensor, Tensor], cache: list[Tensor]) -> list[Tensor]:
        normed = self.attention_norm(x)
        query, key, value = (_heads(project(normed), 128) for project in (self.query, self.key, self.value))
        query, key = _rotate(query, *rotation), _rotate(key, *rotation)
        seen = (
            [torch.cat(pair, 2) for pair in zip(cache, (key, value), strict=True)] if cache else [key, value]
        )
        shared = (heads.unsqueeze(2).expand(-1, -1, 4, -1, -1).flatten(1, 2) for heads in seen)
        x = x + self.out(
            _joined(functional.scaled_dot_product_attention(query, *shared, is_causal=not cache))
        )
        normed = self.mlp_norm(x)
        return [x + self.down(functional.silu(self.gate(normed)) * self.up(normed)), key, value]


class Llama(nn.Module):
    """Two layers and a vocabulary of 32,000. It returns the logits, and each layer's new keys and values."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.layers = nn.Embedding(32000, 4096), nn.ModuleList([LlamaLayer(), LlamaLayer()])
        self.norm, self.head = RmsNorm(4096), _linear(4096, 32000)

    def forward(self, tokens: Tensor, *caches: Tensor) -> tuple[Tensor, ...]:
        first = caches[0].shape[3] if caches else 0
        positions = torch.arange(first, first + tokens.shape[1], device=tokens.device).float()
        frequencies = torch.arange(64, device=tokens.device).mul(-13.122 / 64).exp()
        angles = torch.cat([positions[:, None] * frequencies] * 2, -1)
        x, new = self.embedding(tokens), []
        rotation = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for index, layer in enumerate(self.layers):
            x, *pair = layer(x, rotation, [cache[index] for cache in caches])
            new += pair
        return self.head(self.norm(x)), *new


class ResidualBlock(nn.Module):
    """The block of Stable Diffusion's convolutions, with no embedding of the time."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            _normed_convolution(inputs, outputs), _normed_convolution(outputs, outputs)
        )
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, image: Tensor) -> Tensor:
        return self.shortcut(image) + self.layers(image)


class PixelAttention(nn.Module):
    """The middle of Stable Diffusion's autoencoder, whose one head is as wide as all of the channels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(32, width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, image: Tensor) -> Tensor:
        x = self.norm(image).flatten(2).mT
        heads = (project(x).unsqueeze(1) for project in (self.query, self.key, self.value))
        return image + self.out(functional.scaled_dot_product_attention(*heads).squeeze(1)).mT.reshape(
            image.shape
        )


class DiffusionBlock(nn.Module):
    """A residual block and a transformer block at the second level of Stable Diffusion's U-Net."""

    def __init__(self, width: int = 640, text_width: int = 768) -> None:
        super().__init__()
        self.residual = ResidualBlock(width, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.attentions = nn.ModuleList(
            nn.ModuleList(_linear(n, width) for n in (width, seen, seen, width))
            for seen in (width, text_width)
        )
        self.up, self.down = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)

    def forward(self, image: Tensor, text: Tensor) -> Tensor:
        x = self.residual(image).flatten(2).mT
        for norm, (query, key, value, out), seen in zip(
            self.norms, self.attentions, (None, text), strict=False
        ):
            normed = norm(x)
            context = normed if seen is None else seen
            heads = (_heads(projected, 80) for projected in (query(normed), key(context), value(context)))
            x = x + out(_joined(functional.scaled_dot_product_attention(*heads)))
        hidden, gate = self.up(self.norms[2](x)).chunk(2, -1)
        return (x + self.down(hidden * functional.gelu(gate))).mT.reshape(image.shape)


def _normed_convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def _heads(x: Tensor, width: int) -> Tensor:
    return x.unflatten(-1, (-1, width)).transpose(1, 2)


def _joined(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(2)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


def _random(*shape: int) -> Tensor:
    return torch.rand(shape, dtype=torch.float16)


def _tokens(count: int) -> Tensor:
    return torch.randint(32000, (1, count))


def _classifier(name: str, side: int = 224, **sizes: object) -> Example:
    """The library's default configs are those of ResNet-50, ViT-Base, ConvNeXt-Tiny, Swin-Tiny and so on."""
    config = getattr(transformers, f"{name}Config")(num_labels=1000, **sizes)
    model = getattr(transformers, f"{name}ForImageClassification")(config)
    return Output(model, "logits"), (_random(8, 3, side, side),)


def resnet18() -> Example:
    """The model of `cpu_model.py`, in f32 and for one image."""
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(layer_type="basic", **sizes))
    return Output(model, "logits").eval().requires_grad_(False), (torch.rand(1, 3, 224, 224),)


def _whisper_encoder() -> Example:
    config = transformers.WhisperConfig(
        d_model=512,
        encoder_layers=6,
        encoder_attention_heads=8,
        encoder_ffn_dim=2048,
        decoder_attention_heads=8,
    )
    return Output(transformers.WhisperModel(config).encoder, "last_hidden_state"), (_random(1, 80, 3000),)


def _shipped(name: str, tokens: tuple[int, int], **sizes: object) -> Example:
    """A text model of the library with no head. Sizes that are not given are the library's defaults."""
    model = getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**sizes))
    return Output(model, "last_hidden_state"), (torch.randint(1000, tokens),)


def _qwen2() -> Example:
    """Eight of the layers of Qwen2 0.5B."""
    heads = {"num_attention_heads": 14, "num_key_value_heads": 2}
    return _shipped("Qwen2", (1, 512), hidden_size=896, intermediate_size=4864, num_hidden_layers=8, **heads)


def _t5_encoder() -> Example:
    """The library's default config is that of T5-Small."""
    model = transformers.T5EncoderModel(transformers.T5Config())
    return Output(model, "last_hidden_state"), (torch.randint(1000, (8, 256)),)


def _vae_decoder() -> Example:
    """The decoder of Stable Diffusion's autoencoder, for an image of 256x256."""
    middle = ResidualBlock(512, 512), PixelAttention(512), ResidualBlock(512, 512)
    layers = [nn.Conv2d(4, 512, 3, padding=1), *middle]
    for inputs, width in itertools.pairwise((512, 512, 512, 256, 128)):
        layers += (ResidualBlock(own, width) for own in (inputs, width, width))
        layers += (nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, padding=1)) if width > 128 else ()
    return nn.Sequential(*layers, _normed_convolution(128, 3)), (_random(1, 4, 32, 32),)


def _depth_anything() -> Example:
    """The library's default config is that of the small model."""
    model = transformers.DepthAnythingForDepthEstimation(transformers.DepthAnythingConfig())
    return Output(model, "predicted_depth"), (_random(1, 3, 518, 518),)


def _wav2vec2() -> Example:
    """The library's default config is that of the base model. Each input is five seconds of speech."""
    return Output(transformers.Wav2Vec2Model(transformers.Wav2Vec2Config()), "last_hidden_state"), (
        _random(2, 80000),
    )


def _pythia() -> Example:
    """Eight of the layers of Pythia 410M."""
    sizes = {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_attention_heads": 16,
        "num_hidden_layers": 8,
    }
    return _shipped("GPTNeoX", (2, 512), **sizes)


def _segformer() -> Example:
    """The library's default config is that of SegFormer-B0."""
    model = transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=150))
    return Output(model, "logits"), (_random(4, 3, 512, 512),)


def _efficientnet() -> Example:
    """The library's default config is that of B7, and this is B0."""
    sizes = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
    return _classifier("EfficientNet", **sizes)


def _deberta() -> Example:
    """Six of the layers of DeBERTa-v3-Base, whose attention looks up relative positions."""
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 6}
    positions = {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
    return _shipped("DebertaV2", (4, 256), **sizes, **positions)


def _gemma3() -> Example:
    """Six of the layers of Gemma 3 1B, five of which attend to a sliding window."""
    sizes = {"hidden_size": 1152, "intermediate_size": 6912, "num_hidden_layers": 6, "vocab_size": 32000}
    attention = {
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "sliding_window": 512,
        "use_cache": False,
    }
    return _shipped("Gemma3Text", (1, 1024), **sizes, **attention)


def _cvt() -> Example:
    """The library's default config is that of CvT-13, whose attention projects by depthwise convolutions."""
    return _classifier("Cvt")


def _hifigan() -> Example:
    """SpeechT5's vocoder, with dilated and transposed convolutions. The input is four seconds of speech."""
    return transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig()), (_random(1, 256, 80),)


def _bart() -> Example:
    """BART-Base, with its encoder and its decoder. In f16 it branches on its data, so it cannot be exported."""
    sizes = {"layers": 6, "attention_heads": 12, "ffn_dim": 3072}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    return _shipped("Bart", (4, 256), d_model=768, use_cache=False, **halves)


def _phi3() -> Example:
    """Four of the layers of Phi-3 Mini, which are the library's default config."""
    return _shipped("Phi3", (1, 512), num_hidden_layers=4)


def _olmo2() -> Example:
    """Four of the layers of OLMo 2 1B."""
    sizes = {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 16,
        "num_hidden_layers": 4,
    }
    return _shipped("Olmo2", (1, 512), **sizes, use_cache=False)


ARCHITECTURES: dict[str, Callable[[], Example]] = {
    "resnet50_b8_f16": lambda: _classifier("ResNet"),
    "vit_base_b8_f16": lambda: _classifier("ViT"),
    "llama_prefill512_f16": lambda: (Llama(), (_tokens(512),)),
    "llama_decode_kv1024_f16": lambda: (Llama(), (_tokens(1), *(_random(2, 1, 8, 1023, 128) for _ in "kv"))),
    "convnext_tiny_b8_f16": lambda: _classifier("ConvNext"),
    "whisper_base_encoder_f16": _whisper_encoder,
    "diffusion_block_f16": lambda: (DiffusionBlock(), (_random(2, 640, 32, 32), _random(2, 77, 768))),
    "bert_base_b8_f16": lambda: _shipped("Bert", (8, 128)),
    "gpt2_b2_f16": lambda: _shipped("GPT2", (2, 512)),
    "qwen2_prefill512_bf16": _qwen2,
    "swin_tiny_b8_f16": lambda: _classifier("Swin"),
    "t5_small_encoder_b8_f16": _t5_encoder,
    "mobilenet_v2_b8_f16": lambda: _classifier("MobileNetV2"),
    "regnet_b8_f16": lambda: _classifier("RegNet"),
    "mobilevit_b8_f16": lambda: _classifier("MobileViT", side=256),
    "vae_decoder_f16": _vae_decoder,
    "depth_anything_f16": _depth_anything,
    "wav2vec2_base_b2_f16": _wav2vec2,
    "pythia_b2_f16": _pythia,
    "segformer_b0_b4_f16": _segformer,
    "efficientnet_b0_b8_f16": _efficientnet,
    "modernbert_b4_f16": lambda: _shipped("ModernBert", (4, 512), num_hidden_layers=9),
    "deberta_v3_b4_f16": _deberta,
    "gemma3_prefill1024_bf16": _gemma3,
    "cvt_b8_f16": _cvt,
    "hifigan_f16": _hifigan,
    "bart_base_b4_bf16": _bart,
    "phi3_prefill512_bf16": _phi3,
    "levit_b8_f16": lambda: _classifier("Levit"),
    "opt_125m_b2_f16": lambda: _shipped("OPT", (2, 512), use_cache=False),
    "pvt_v2_b0_b8_f16": lambda: _classifier("PvtV2"),
    "olmo2_prefill512_bf16": _olmo2,
}
CONVOLUTIONAL = (
    "resnet50_b8_f16",
    "convnext_tiny_b8_f16",
    "diffusion_block_f16",
    "mobilenet_v2_b8_f16",
    "regnet_b8_f16",
    "efficientnet_b0_b8_f16",
    "vae_decoder_f16",
    "hifigan_f16",
)
"""The others are transformers."""
NO_GRAPH = ("deberta_v3_b4_f16",)
"""These copy from the host in each call, so PyTorch cannot capture them. They can be exported, but not raced."""


def build(name: str, device: str) -> Example:
    with torch.device(device):
        model, inputs = ARCHITECTURES[name]()
    element = torch.bfloat16 if name.endswith("_bf16") else torch.float16
    return model.to(element).eval().requires_grad_(False), inputs
