"""Architectures for `benchmarks.sweep`, with seeded weights. Each has one input and one output.

A workload is NAME:BATCH. A name that is not listed here is a model of timm's, at its own input size.
"""

from collections.abc import Callable

import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
from torch import Tensor, nn

SUITES = {
    "cliffs": "vae:1 sd_down:2 lstm:8 dinov2:1 llama_prefill:1 deberta:8 convnext_tiny:8 t5:8 esrgan:1",
    "timm": """efficientnet_b0:8 mobilenetv2_100:32 regnety_016:8 resnext50_32x4d:8 densenet121:8 inception_v3:8
        swin_tiny_patch4_window7_224:8 mixer_b16_224:8 poolformer_s12:8 mobilevit_s:8 levit_192:8 pvt_v2_b1:8
        ghostnet_100:8 res2net50_26w_4s:8 vgg16:8 beit_base_patch16_224:8 convmixer_768_32:4 xcit_tiny_12_p16_224:8
        resnetv2_50d_gn:8 edgenext_small:8 mvitv2_tiny:8 focalnet_tiny_srf:8 cait_xxs24_224:8 volo_d1_224:8
        maxvit_tiny_tf_224:8 swinv2_tiny_window8_256:8 eca_nfnet_l0:8 efficientvit_b1:8 eva02_small_patch14_224:8
        resnest26d:8 inception_next_tiny:8 convnextv2_nano:8 hiera_tiny_224:8 davit_tiny:8""",
    "transformers": """distilbert:8 albert:8 mpnet:8 modernbert:4 gpt_neox:1 qwen3:1 whisper_encoder:1 wav2vec2:1
        segformer:1 clip_vision:8 bloom:1 sam:1 hifigan:1 gemma2:1 conformer:1 convbert:8 swin2sr:1 encodec:1
        xlnet:8""",
    "diffusers": "unet2d:2 dit:2 vae_encoder:1",
    "torchvision": "shufflenet:8 deeplab:1 r3d:2",
}
SUITES["all"] = " ".join(SUITES.values())


class Called(nn.Module):
    """A network with the call that gives its one output."""

    def __init__(self, net: nn.Module, call: Callable[[nn.Module, Tensor], Tensor]) -> None:
        super().__init__()
        self.net, self.call = net, call

    def forward(self, x: Tensor) -> Tensor:
        return self.call(self.net, x)


def hidden(net: nn.Module) -> nn.Module:
    return Called(net, lambda net, x: net(x).last_hidden_state)


def conv3(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, stride, 1)


class DenseBlock(nn.Module):
    """ESRGAN's: each convolution reads the outputs of all those before it."""

    def __init__(self) -> None:
        super().__init__()
        self.growing = nn.ModuleList(conv3(width, 32) for width in (64, 96, 128, 160))
        self.last = conv3(192, 64)

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for conv in self.growing:
            features.append(F.leaky_relu(conv(torch.cat(features, 1)), 0.2))
        return x + 0.2 * self.last(torch.cat(features, 1))


def normed_conv(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), conv3(inputs, outputs))


class ResnetBlock(nn.Module):
    """A diffusion model's, without the time embedding."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = normed_conv(inputs, outputs), normed_conv(outputs, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x)) + self.shortcut(x)


class SpatialTransformer(nn.Module):
    """Self-attention between the pixels of a feature map, and optionally a GEGLU."""

    def __init__(self, width: int, heads: int, geglu: bool) -> None:
        super().__init__()
        self.heads, self.norm, self.out = heads, nn.GroupNorm(32, width), nn.Linear(width, width)
        self.qkv = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.up = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 8 * width)) if geglu else None
        self.down = nn.Linear(4 * width, width) if geglu else None

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x).flatten(2).transpose(1, 2)
        split = (*tokens.shape[:2], self.heads, -1)
        heads = [project(tokens).reshape(split).transpose(1, 2) for project in self.qkv]
        tokens = tokens + self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        if self.up:
            value, gate = self.up(tokens).chunk(2, -1)
            tokens = tokens + self.down(value * F.gelu(gate))
        return x + tokens.transpose(1, 2).reshape(x.shape)


def vae_decoder() -> nn.Module:
    net = nn.Sequential(conv3(4, 512), ResnetBlock(512, 512), SpatialTransformer(512, 1, False), ResnetBlock(512, 512))
    for before, width in ((512, 512), (512, 512), (512, 256), (256, 128)):
        net.extend(ResnetBlock(inputs, width) for inputs in (before, width, width))
        if width > 128:
            net.extend([nn.Upsample(scale_factor=2.0), conv3(width, width)])
    return net.append(normed_conv(128, 3))


def unet_down_path() -> nn.Module:
    net = nn.Sequential(conv3(4, 320))
    for before, width in ((320, 320), (320, 640), (640, 1280)):
        for inputs in (before, width):
            net.extend([ResnetBlock(inputs, width), SpatialTransformer(width, 8, True)])
        net.append(conv3(width, width, 2))
    return net


def esrgan() -> nn.Module:
    tail = nn.Upsample(scale_factor=2.0), conv3(64, 64), nn.LeakyReLU(0.2), conv3(64, 12), nn.PixelShuffle(2)
    return nn.Sequential(conv3(3, 64), *(DenseBlock() for _ in range(18)), *tail)


def deberta() -> nn.Module:
    size = {"hidden_size": 768, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 3072}
    positions = {"pos_att_type": ["p2c", "c2p"], "position_buckets": 256, "share_att_key": True}
    return hidden(hf.DebertaV2Model(hf.DebertaV2Config(vocab_size=32000, relative_attention=True, **size, **positions)))


def decoder(family: str, width: int, heads: int, **more: int) -> nn.Module:
    size = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": heads, "num_hidden_layers": 4}
    return hidden(
        hf.AutoModel.from_config(hf.AutoConfig.for_model(family, vocab_size=32000, use_cache=False, **size, **more))
    )


def encoder(family: str, **settings: object) -> nn.Module:
    return hidden(hf.AutoModel.from_config(hf.AutoConfig.for_model(family, **settings)))


def diffusion(name: str) -> nn.Module:
    import diffusers

    def steps(x: Tensor) -> Tensor:
        return torch.full(x.shape[:1], 500, device=x.device)

    if name == "unet2d":
        return Called(
            diffusers.UNet2DModel(block_out_channels=(128, 256, 256, 512)), lambda net, x: net(x, steps(x)).sample
        )
    if name == "dit":
        net = diffusers.DiTTransformer2DModel(num_layers=6)
        return Called(net, lambda net, x: net(x, steps(x), steps(x)).sample)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    return diffusers.AutoencoderKL(block_out_channels=(128, 256, 512), **blocks).encoder


def deeplab() -> nn.Module:
    return Called(
        torchvision.models.segmentation.deeplabv3_resnet50(weights_backbone=None), lambda net, x: net(x)["out"]
    )


# Each with the shape of one item of its input. A bare number is a count of token ids.
MODELS: dict[str, tuple[Callable[[], nn.Module], int | tuple[int, ...]]] = {
    "vae": (vae_decoder, (4, 64, 64)),
    "sd_down": (unet_down_path, (4, 64, 64)),
    "esrgan": (esrgan, (3, 256, 256)),
    "lstm": (
        lambda: Called(nn.LSTM(256, 256, 2, batch_first=True, bidirectional=True), lambda net, x: net(x)[0]),
        (200, 256),
    ),
    "dinov2": (
        lambda: Called(timm.create_model("vit_base_patch14_dinov2"), lambda net, x: net.forward_features(x)),
        (3, 518, 518),
    ),
    "llama_prefill": (lambda: decoder("llama", 2048, 16, num_key_value_heads=4), 4096),
    "deberta": (deberta, 256),
    "t5": (lambda: hidden(hf.T5EncoderModel(hf.T5Config(feed_forward_proj="gated-gelu"))), 512),
    "bert": (lambda: encoder("bert"), 128),
    "distilbert": (lambda: encoder("distilbert"), 384),
    "albert": (lambda: encoder("albert", hidden_size=768, num_attention_heads=12, intermediate_size=3072), 128),
    "mpnet": (lambda: encoder("mpnet", num_hidden_layers=6), 200),
    "modernbert": (lambda: encoder("modernbert", num_hidden_layers=6), 1024),
    "gpt_neox": (lambda: decoder("gpt_neox", 1024, 16), 2048),
    "qwen3": (lambda: decoder("qwen3", 1024, 16, num_key_value_heads=8), 1024),
    "whisper_encoder": (lambda: hidden(hf.WhisperModel(hf.WhisperConfig()).encoder), (80, 3000)),
    "wav2vec2": (lambda: encoder("wav2vec2", num_hidden_layers=6), (160000,)),
    "segformer": (
        lambda: Called(
            hf.SegformerForSemanticSegmentation(hf.SegformerConfig(num_labels=150)), lambda net, x: net(x).logits
        ),
        (3, 512, 512),
    ),
    "clip_vision": (lambda: encoder("clip_vision_model"), (3, 224, 224)),
    "bloom": (
        lambda: encoder("bloom", vocab_size=32000, hidden_size=1024, n_head=16, n_layer=2, use_cache=False),
        1024,
    ),
    "sam": (
        lambda: hidden(
            hf.SamVisionModel(hf.SamVisionConfig(num_hidden_layers=3, global_attn_indexes=[2], initializer_range=0.02))
        ),
        (3, 1024, 1024),
    ),
    "hifigan": (lambda: hf.SpeechT5HifiGan(hf.SpeechT5HifiGanConfig(initializer_range=0.03)), (400, 80)),
    "gemma2": (lambda: decoder("gemma2", 1024, 8, num_key_value_heads=4, attn_implementation="eager"), 1024),
    "conformer": (lambda: encoder("wav2vec2-conformer", num_hidden_layers=4), (160000,)),
    "convbert": (lambda: encoder("convbert", num_hidden_layers=6), 256),
    "swin2sr": (lambda: encoder("swin2sr", depths=[4, 4], num_heads=[6, 6]), (3, 128, 128)),
    "encodec": (lambda: hf.EncodecModel(hf.EncodecConfig()).decoder, (128, 375)),
    "xlnet": (lambda: encoder("xlnet", n_layer=4, use_mems_eval=False), 256),
    "unet2d": (lambda: diffusion("unet2d"), (3, 64, 64)),
    "dit": (lambda: diffusion("dit"), (4, 32, 32)),
    "vae_encoder": (lambda: diffusion("vae_encoder"), (3, 256, 256)),
    "shufflenet": (torchvision.models.shufflenet_v2_x1_0, (3, 224, 224)),
    "deeplab": (deeplab, (3, 520, 520)),
    "r3d": (torchvision.models.video.r3d_18, (3, 16, 112, 112)),
}


def _settle_batch_norms(net: nn.Module, x: Tensor) -> None:
    """Give them the statistics of what reaches them, or a deep network's signal would vanish or explode."""

    def adopt(norm: nn.Module, inputs: tuple[Tensor]) -> None:
        mean_square = inputs[0].square().mean()
        norm.running_var.fill_(mean_square + 1e-3)
        norm.weight.uniform_(0.5, 1.0)
        norm.bias.normal_(0.9, 0.2)

    norms = [layer for layer in net.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.affine]
    hooks = [norm.register_forward_pre_hook(adopt) for norm in norms]
    if hooks:
        net(x)
    for hook in hooks:
        hook.remove()


def create(workload: str, device: str) -> tuple[nn.Module, Tensor]:
    """The float32 model and its input."""
    name, batch = workload.split(":")
    torch.manual_seed(0)
    if name in MODELS:
        net, item = MODELS[name][0](), MODELS[name][1]
    else:
        net = timm.create_model(name)
        item = net.pretrained_cfg["input_size"]
    x = torch.randint(1000, 30000, (int(batch), item)) if isinstance(item, int) else torch.randn(int(batch), *item)
    for weight in net.requires_grad_(False).parameters():
        if (
            weight.numel() and weight.abs().max() < 1e-3
        ):  # A head or a layer scale that starts near 0 would hide errors.
            weight.normal_(0, 0.02 if weight.squeeze().dim() > 1 else 0.1)
    net, x = net.eval().to(device), x.to(device)
    _settle_batch_norms(net, x)
    return net, x
