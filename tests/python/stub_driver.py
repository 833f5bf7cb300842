"""Builds drivers whose entry points begin with chosen instructions and then go on to the simulator."""

from pathlib import Path

from support import HEADER, SIMULATOR, output, tool

PROGRAMS = Path(__file__).with_name("programs")

# Each leaves the arguments and the stack as it found them, and jumps to `.Lwrong` if it was moved carelessly.
PROLOGUES = {
    "NVIDIA's": """
        push %rbp; mov %rsp, %rbp; push %r12; sub $8, %rsp; cmpl $0x5eed, marker(%rip)
        lea 8(%rsp), %rsp; pop %r12; pop %rbp; jne .Lwrong""",
    # A thread spends most of its time between these, inside the five bytes that the jump replaces.
    "slow instructions": "push %rbp; pause; pause; pop %rbp",
    "a branch target marker": "endbr64; push %rbp; mov %rsp, %rbp; pop %rbp",
    "a relative load": "mov marker(%rip), %eax; cmp $0x5eed, %eax; jne .Lwrong",
    "a relative comparison": "cmpl $0x5eed, marker(%rip); jne .Lwrong",
    "a conditional jump": "xor %eax, %eax; jz 1f; ud2; ud2; 1:",
    "another hook's near jump": "{disp32} jmp 1f; ud2; 1: incq rival_calls(%rip)",
    "another hook's far jump": "jmp *2f(%rip); ud2; .data; 2: .quad 1f; .text; 1: incq rival_calls(%rip)",
}
# retour cannot move this one.
IMMOVABLE = "inc %rcx; loop 1f; .fill 8, 1, 0x90; 1:"

LOADER = """
#include <dlfcn.h>
__attribute__((visibility("hidden"))) long marker = 0x5eed, rival_calls;
long count_rival_calls(void) { return rival_calls; }
"""


def compile_plain(target, *inputs):
    """Unlike `compile_c`, it does not link vramp."""
    output(tool("cc"), "-O1", "-Wall", "-Wextra", "-Werror", f"-I{HEADER.parent}", *inputs, "-ldl", "-o", target)
    return target


def simulator_exports():
    return [line.split()[-1] for line in output(tool("nm"), "-D", "--defined-only", SIMULATOR).splitlines()]


def disguised_simulator(folder):
    """A copy that vramp does not know for a driver."""
    copy = folder / "libcore.so.1"
    copy.write_bytes(SIMULATOR.read_bytes().replace(b"libcuda.so.1\0", b"libcore.so.1\0"))
    return copy


def build(folder, prologue, **exceptions):
    """`exceptions` gives single entry points another prologue."""
    names, code = simulator_exports(), [".text", ".Lwrong: ud2", ".Ldone: xor %eax, %eax; ret"]
    for name in names:
        code += [f".globl {name}; .type {name}, @function; .p2align 4; {name}:"]
        code += [exceptions.get(name, prologue)] if name.startswith("cu") else []
        # Freeing null is as quick as in the real driver.
        code += ["test %rdi, %rdi; jz .Ldone"] if name == "cuMemFree_v2" else []
        code += [f"jmp *real_{name}(%rip)"]
    (folder / "entries.s").write_text("\n".join([*code, '.section .note.GNU-stack, "", @progbits', ""]))
    real = disguised_simulator(folder)
    (folder / "loader.c").write_text(
        LOADER
        + "".join(f'__attribute__((visibility("hidden"))) void *real_{name};\n' for name in names)
        + f'__attribute__((constructor)) static void load(void) {{ void *real = dlopen("{real}", RTLD_NOW);\n'
        + "".join(f'real_{name} = dlsym(real, "{name}");\n' for name in names)
        + "}\n"
    )
    sources = folder / "entries.s", folder / "loader.c"
    return compile_plain(folder / "libcuda.so.1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *sources)


def wsl_loader(folder, real, name="libcuda.so.1", at_first_call=True):
    """Passes each call on to `real`, whose own functions `cuGetProcAddress` then gives."""
    function = """
        long NAME(long a, long b, long c, long d, long e, long f) {
            return ((long (*)(long, long, long, long, long, long))dlsym(real(), "NAME"))(a, b, c, d, e, f);
        }"""
    source = f"""
        #include <dlfcn.h>
        {"" if at_first_call else "__attribute__((constructor))"}
        static void *real(void) {{ return dlopen("{real}", RTLD_NOW); }}
    """
    folder.mkdir(exist_ok=True)
    (folder / "wsl.c").write_text(source + "".join(function.replace("NAME", name) for name in simulator_exports()))
    return compile_plain(folder / name, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", folder / "wsl.c")


def obstacles(folder):
    return compile_plain(folder / "libobstacles.so", "-shared", "-fPIC", PROGRAMS / "obstacles.c")


def late_attach_program(folder):
    return compile_plain(folder / "late_attach", "-pthread", PROGRAMS / "late_attach.c")
