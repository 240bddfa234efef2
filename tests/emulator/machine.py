"""The machine that is emulated."""

import dataclasses
import os
import re

# SMs, KiB of shared memory for a block, and the threads and blocks that an SM holds. A card takes the last row at or
# below its capability.
_CARDS = {
    70: (80, 96, 2048, 32),
    75: (40, 64, 1024, 16),
    80: (108, 163, 2048, 32),
    86: (72, 99, 1536, 16),
    87: (16, 163, 1536, 16),
    89: (58, 99, 1536, 24),
    90: (132, 227, 2048, 32),
    100: (148, 227, 2048, 32),
    110: (20, 227, 1536, 24),
    120: (84, 99, 1536, 24),
}


@dataclasses.dataclass(frozen=True)
class Machine:
    """Each field reaches the driver, and child processes, as the variable EMULATED_<FIELD>."""

    capability: int
    processors: int
    shared_bytes: int
    threads_per_processor: int
    blocks_per_processor: int
    driver: int = 13990
    """As cuDriverGetVersion gives it. The default takes the PTX of any CUDA 13."""
    compute_mode: int = 0
    """CUcomputemode: 3 is exclusive-process."""
    devices: int = 1
    memory_bytes: int = 4 << 30
    l2_bytes: int = 1 << 20
    """Small, since the tuner clears twice this before each timing."""
    seed: int = 0
    """Unless it is 0, warps run in an order shuffled by it, with up to three clusters resident."""
    watchdog_seconds: int = 120
    ptxas: int = 0
    """Whether kernels are also assembled, which is slower, and finds what only ptxas refuses."""
    triton: int = 0
    """Whether Triton can be imported. cuBLASLt and cuDNN never can."""

    @classmethod
    def named(cls, text):
        """From a card and any fields, such as "sm_90" or "sm_86,driver=12020,processors=4"."""
        card, *changes = text.split(",")
        fields = [field.name for field in dataclasses.fields(cls)]
        found = re.fullmatch(r"sm_([7-9]\d|[1-9]\d\d)", card)
        pairs = [re.fullmatch(rf"({'|'.join(fields)})=(\d+)", change.strip()) for change in changes]
        if not found or not all(pairs):
            raise ValueError(f"{text!r} is not like sm_90,processors=4. The fields are {', '.join(fields)}.")
        processors, kibibytes, *limits = _CARDS[max(known for known in _CARDS if known <= int(found[1]))]
        plain = cls(int(found[1]), processors, kibibytes << 10, *limits)
        return dataclasses.replace(plain, **{pair[1]: int(pair[2]) for pair in pairs})

    @classmethod
    def inherited(cls):
        return cls(
            **{field.name: int(os.environ[f"EMULATED_{field.name.upper()}"]) for field in dataclasses.fields(cls)}
        )

    def variables(self):
        return {f"EMULATED_{name.upper()}": str(value) for name, value in dataclasses.asdict(self).items()}
