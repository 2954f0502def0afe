"""What the generators know of a processor."""

from dataclasses import dataclass

_X86 = "x86_64-unknown-linux-gnu"


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    lanes: int
    """float32 values in a vector register."""
    registers: int
    cache_bytes: int
    """Of one core's second-level cache."""
    spare_adders: bool = False
    """Whether it has two adders beside its two multiply-add units, as AMD's from Zen 3 on do."""
    byte_products: bool = False
    """Whether one instruction sums four products of bytes (VNNI)."""
    bfloat_products: bool = False
    """Whether one instruction sums two products of bfloat16."""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def description(self) -> str:
        return f"{self.cpu}, {32 * self.lanes}-bit vectors"

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


AVX2 = Target(_X86, "haswell", "+avx2,+fma,+f16c", 8, 16, 512 << 10)
AVX512 = Target(_X86, "skylake-avx512", "+avx2,+fma,+avx512f,+avx512bw", 16, 32, 1 << 20)
NEON = Target("aarch64-unknown-linux-gnu", "generic", "+neon", 4, 32, 1 << 20)
