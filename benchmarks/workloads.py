"""What is measured: the models' signatures and the workloads. Free of PyTorch, so that commands start at once."""

from dataclasses import dataclass, replace

Shape = tuple[int, ...]

ERROR_LIMITS = {"fp32": 1e-3, "tf32": 1e-2, "fp16": 1e-2}  # relative L2, against the fp32 PyTorch model


@dataclass(frozen=True)
class Model:
    """A model's ONNX signature. All of its inputs have the same shape and type."""

    name: str
    inputs: tuple[str, ...]
    dtype: str
    axes: dict[int, str]  # the inputs' dynamic axes
    outputs: dict[str, dict[int, str]]  # name -> dynamic axes
    profile: tuple[Shape, Shape, Shape]  # min, opt and max of a dynamic engine
    small: Shape  # traced for export, and timed in smoke runs
    odd: Shape  # inside the profile, and as irregular as the model allows
    convolutional: bool = True


@dataclass(frozen=True)
class Workload:
    """A model at one shape and precision."""

    label: str
    title: str
    model: str
    shape: Shape
    precision: str = "fp16"

    @property
    def name(self) -> str:
        return self.label if self.precision == "fp16" else f"{self.label}-{self.precision}"


BATCH = {0: "batch"}
IMAGE = {0: "batch", 2: "height", 3: "width"}
TEXT = {0: "batch", 1: "sequence"}

_RESNET = Model(
    "resnet50",
    inputs=("images",),
    dtype="float32",
    axes=IMAGE,
    outputs={"logits": BATCH},
    profile=((1, 3, 64, 64), (8, 3, 224, 224), (32, 3, 384, 384)),
    small=(2, 3, 96, 128),
    odd=(3, 3, 161, 195),
)
_BERT = Model(
    "bert_base",
    inputs=("input_ids",),
    dtype="int64",
    axes=TEXT,
    outputs={"last_hidden_state": TEXT},
    profile=((1, 2), (8, 128), (32, 512)),
    small=(2, 16),
    odd=(3, 77),
    convolutional=False,
)
MODELS = {
    model.name: model
    for model in (
        _RESNET,
        replace(_RESNET, name="mobilenet_v3"),
        _BERT,
        replace(_BERT, name="bert_base_masked", inputs=("input_ids", "attention_mask")),
        replace(_BERT, name="gpt2", profile=((1, 2), (1, 512), (4, 1024))),
        replace(
            _RESNET,
            name="vit_b16",
            axes=BATCH,
            profile=((1, 3, 224, 224), (8, 3, 224, 224), (32, 3, 224, 224)),
            small=(2, 3, 224, 224),
            odd=(3, 3, 224, 224),
            convolutional=False,
        ),
        Model(
            "table_transformer",
            inputs=("samples",),
            dtype="float32",
            axes={1: "height", 2: "width"},
            outputs={"logits": {}, "pred_boxes": {}},
            profile=((3, 80, 80), (3, 800, 1000), (3, 1000, 1000)),
            small=(3, 128, 160),
            odd=(3, 517, 391),
        ),
        Model(
            "yolov5s",  # height and width are multiples of 32
            inputs=("images",),
            dtype="float32",
            axes=IMAGE,
            outputs={"detections": {0: "batch", 1: "anchors"}},
            profile=((1, 3, 64, 64), (1, 3, 640, 640), (16, 3, 1280, 1280)),
            small=(2, 3, 96, 128),
            odd=(3, 3, 224, 160),
        ),
        Model(
            "rife_lite",  # height and width are multiples of 32
            inputs=("frame_a", "frame_b"),
            dtype="float32",
            axes={2: "height", 3: "width"},
            outputs={"frame": {2: "height", 3: "width"}},
            profile=((1, 3, 64, 64), (1, 3, 512, 512), (1, 3, 1024, 1024)),
            small=(1, 3, 96, 128),
            odd=(1, 3, 224, 160),
        ),
        Model(
            "unet",  # height and width are multiples of 16
            inputs=("images",),
            dtype="float32",
            axes=IMAGE,
            outputs={"logits": IMAGE},
            profile=((1, 3, 32, 32), (1, 3, 256, 256), (4, 3, 512, 512)),
            small=(2, 3, 32, 48),
            odd=(3, 3, 80, 48),
        ),
    )
}

CORE = (
    Workload("resnet50-b1", "ResNet-50, 1", "resnet50", (1, 3, 224, 224)),
    Workload("resnet50-b32", "ResNet-50, 32", "resnet50", (32, 3, 224, 224)),
    Workload("bert_base-b1", "BERT-base x128, 1", "bert_base", (1, 128)),
    Workload("bert_base-b32", "BERT-base x128, 32", "bert_base", (32, 128)),
    Workload("vit_b16-b1", "ViT-B/16, 1", "vit_b16", (1, 3, 224, 224)),
    Workload("vit_b16-b32", "ViT-B/16, 32", "vit_b16", (32, 3, 224, 224)),
    Workload("table_transformer-b1", "Table Transformer 800x1000, 1", "table_transformer", (3, 800, 1000)),
)
ALL = (
    *CORE,
    Workload("yolov5s-b1", "YOLOv5s 640, 1", "yolov5s", (1, 3, 640, 640)),
    Workload("yolov5s-b16", "YOLOv5s 640, 16", "yolov5s", (16, 3, 640, 640)),
    Workload("rife_lite-b1", "RIFE-lite 512, 1", "rife_lite", (1, 3, 512, 512)),
    Workload("mobilenet_v3-b1", "MobileNetV3-large, 1", "mobilenet_v3", (1, 3, 224, 224)),
    Workload("unet-b1", "U-Net 256, 1", "unet", (1, 3, 256, 256)),
    Workload("gpt2-b1", "GPT-2 prefill x512, 1", "gpt2", (1, 512)),
    Workload("resnet50-b32", "ResNet-50, 32", "resnet50", (32, 3, 224, 224), "tf32"),
    Workload("bert_base-b32", "BERT-base x128, 32", "bert_base", (32, 128), "tf32"),
)
SUITES = {"core": CORE, "all": ALL}

PEERS = ("pytorch", "hand-fused", "torch.compile")  # in the order they are prepared: the slowest to prepare is last
RUNNERS = (*PEERS, "tactica")


@dataclass(frozen=True)
class Variant:
    """Another way to build a workload's engine, timed beside the usual one."""

    title: str
    workloads: tuple[str, ...]
    disabled: str = ""  # for TACTICA_DISABLE
    precision: str | None = None
    choices: str = ""  # what `quantized_accuracy` prints for the trained model; see `layer_choices`


_WITH_HAND_FUSED = tuple(work.name for work in CORE[:6])
VARIANTS = {
    "no-triton": Variant("No Triton", tuple(work.name for work in ALL), "triton"),
    "no-hopper": Variant("No Triton, no Hopper kernels", _WITH_HAND_FUSED, "triton,hopper"),
    "int8": Variant("INT8", ("resnet50-b32",), precision="int8"),
    "int8-vit": Variant(
        "INT8", ("vit_b16-b1", "vit_b16-b32"), "", "int8", "8ss8sss8sss8s8sss8sss8sss8sss8s8s8s8s888s8sss8ss8"
    ),
    "int8-bert": Variant(
        "INT8", ("bert_base-b1", "bert_base-b32"), "", "int8", "s8s8s8sss8shssshsshhs8hhs8sss8s8ssshs8shs8shshss"
    ),
    "fp8": Variant("FP8", ("bert_base-b32",), precision="fp8"),
}
