"""Turns IR into object code, and links object code into this process."""

from collections.abc import Iterable
from functools import cache

import llvmlite.binding as llvm

from app.engines.cpu.emit.function import Module
from app.engines.cpu.target import AVX2, AVX512, NEON, Target
from app.system import second_level_cache_bytes

LLVM_VERSION = ".".join(map(str, llvm.llvm_version_info))


@cache
def host_target() -> Target:
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if not triple.startswith("x86_64"):
        lanes, registers = NEON.lanes, NEON.registers
    elif features.get("avx512bw"):
        lanes, registers = AVX512.lanes, AVX512.registers
    else:
        lanes, registers = 8 if features.get("avx") else 4, AVX2.registers
    cpu = llvm.get_host_cpu_name()
    return Target(
        triple,
        cpu,
        features.flatten(),
        lanes,
        registers,
        second_level_cache_bytes() or AVX2.cache_bytes,
        spare_adders=cpu.startswith("znver") and cpu not in ("znver1", "znver2"),
        byte_products=bool(features.get("avx512vnni") or features.get("avxvnni")),
        bfloat_products=bool(features.get("avx512bf16")),
    )


def kernel_name(code: int) -> str:
    return f"kernel{code}"


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()


def _machine(target: Target) -> llvm.TargetMachine:
    _initialize()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
    )


def compile_module(module: Module, target: Target) -> bytes:
    """The generators have unrolled, vectorised and hoisted already, so LLVM only tidies up.

    Its full pipeline takes twice as long, and the code is no faster.
    """
    machine = _machine(target)
    with llvm.create_context() as context, llvm.parse_assembly(str(module), context) as parsed:
        parsed.triple, parsed.data_layout = target.triple, str(machine.target_data)
        parsed.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return bytes(machine.emit_object(parsed))


class Library:
    """Object code, linked into this process until `close`."""

    def __init__(self, code: bytes, names: Iterable[str]) -> None:
        _initialize()
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        wanted = list(names)
        for name in wanted:
            builder.export_symbol(name)
        self._linker = llvm.create_lljit_compiler()
        self._linked = builder.link(self._linker, "library")
        self.addresses: dict[str, int] = {name: self._linked[name] for name in wanted}

    def close(self) -> None:
        self._linked.close()
        self._linker.close()
