"""Signatures as the compiler states them, and what pack.toml may say beside them."""

import pytest

from cubin_loader import CubinLoaderError
from cubin_loader.build import builder, signatures
from cubin_loader.build.variants import read_recipe
from kernel_manifest.schema import Parameter as P

pytestmark = pytest.mark.nvcc

SOURCE = r"""
#include <cuda.h>
#include <cuda_fp16.h>
#include <type_traits>
namespace ops {
enum class Mode : short { exact, a1b = -3 };
enum Flags : unsigned char { LOW = 1, HIGH = 128 };
struct Empty {};
struct Base { int first; static int shared; };
struct Pair { int rows; float scale; };
struct Large { int rows, columns; const float* in; double pad[30]; };
struct All : Base, Empty {
  Mode mode; Flags flags; float grid[2][3];
  union { int whole; float real; };
  struct { char inner; };
  unsigned low : 3, : 2, high : 9;
  Empty nothing; CUtensorMap map; Pair pairs[2]; __half half; __int128 wide;
};
template <class A, class B> struct Both { A a[50]; B b; };

__global__ void everything(const __grid_constant__ All all, Empty) {}
__global__ void pointers(const __half* __restrict__ a, volatile unsigned* b, const float4* c,
                         char* d, float* const e, int** f, void (*g)(int, Large)) {}
template <class... T> static __global__ void pack(T... items) {}
// Braces in text and in constraints, a declaration, and large structs with no name.
template <int N> __global__ std::enable_if_t<(N > 1) && std::true_type{}> odd(Both<int, char>, int);
template <int N> __global__ std::enable_if_t<(N > 1) && std::true_type{}>
__launch_bounds__(N < 64 ? 32 : 64) odd(Both<int, char>, int n) {
  asm volatile(R"x(// }")x" "\n// }"); (void)'}'; (void)1'0;
}
template <class T> __global__ void constrained(const ops::Large, [[maybe_unused]] T t = T{})
  requires requires { T{}; } { }
}
extern "C" __global__ void plain(const float* in, float* out, ops::Pair pair, unsigned n) {}
"""
SYMBOLS = ["everything", "pointers", "pack<int, ops::Large>", "odd<2>", "constrained<float>"]
HEAD = 'name = "kinds"\nversion = "1"\n'
KERNEL = '[[kernels]]\nop = "{}"\nsymbol = "{}"\nsource = "kinds.cu"\ntargets = ["sm_90"]\n'
PLAIN = KERNEL.format("plain", "plain")
DECLARED = """
structs.pair = [{ name = "rows", type = "i32" }, { name = "scale", type = "f32" }]
signatures.plain = [
  { name = "in", type = "f32*" }, { name = "out", type = "f32*" },
  { name = "pair", type = "pair" }, { name = "n", type = "u32" },
]
"""


@pytest.fixture(scope="module")
def stated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    (folder / "kinds.cu").write_text(SOURCE)
    kernels = [KERNEL.format(symbol.split("<")[0], f"ops::{symbol}") for symbol in SYMBOLS]
    (folder / "pack.toml").write_text("".join([HEAD, PLAIN, *kernels]))
    manifest = builder.build(folder, folder / "out").manifest
    return {kernel.op: manifest.signatures[kernel.signature] for kernel in manifest.kernels}


@pytest.fixture
def settle(stated, tmp_path):
    """What the build makes of `plain`, and its warnings, given parts of a pack.toml."""

    def settled(top="", own=""):
        (tmp_path / "kinds.cu").touch()
        (tmp_path / "pack.toml").write_text(f"{HEAD}{top}\n{PLAIN}{own}")
        [variant], warnings = read_recipe(tmp_path)[1], []
        return signatures.settle(variant, stated["plain"], "13.0", warnings.append), warnings

    return settled


def test_every_kind_of_field(stated):
    whole, empty = stated["everything"]
    fields = {field.name: field for field in whole.fields}
    start = fields["map"].offset  # 64 or 128, by the toolkit
    pair = (P("rows", "i32", offset=0), P("scale", "f32", offset=4))
    either = (P("whole", "i32", offset=0), P("real", "f32", offset=0))
    assert whole.fields == (
        P("first", "i32", offset=0),
        P("mode", "i16", offset=4, values={"exact": 0, "a1b": -3}),
        P("flags", "u8", offset=6, values={"LOW": 1, "HIGH": 128}),
        P("grid", "f32", offset=8, shape=(2, 3)),
        P("anonymous", "union", either, offset=32, size=4),
        P("inner", "i8", offset=36),
        P("low", "u32", offset=36, bits=(8, 3)),
        P("high", "u32", offset=36, bits=(13, 9)),
        P("map", "tensor_map", offset=start),
        P("pairs", "struct", pair, offset=start + 128, size=8, shape=(2,)),
        P("half", "f16", offset=start + 144),
        P("wide", "bytes", offset=start + 160, size=16),
    )
    assert empty == P("arg1", "struct", size=1)


def test_pointers_keep_their_element_and_constness(stated):
    kinds = [("const " if p.const else "") + p.type for p in stated["pointers"]]
    assert kinds == ["const f16*", "u32*", "const void*", "void*", "f32*", "void*", "void*"]


def test_declarations_of_every_form_keep_all_their_parameters(stated):
    found = {op: [(p.name, p.size) for p in stated[op]] for op in ("pack", "odd", "constrained")}
    assert found == {
        "pack": [("items_0", None), ("items_1", 256)],
        "odd": [("arg0", 204), ("n", None)],
        "constrained": [("arg0", 256), ("t", None)],
    }


def test_a_true_declaration_gains_the_compilers_const(settle):
    signature, warnings = settle(DECLARED)
    assert ([p.const for p in signature], warnings) == ([True, False, False, False], [])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"u32"', '"f32"', "n is declared as f32, and the kernel's is u32"),
        ('"u32"', '"u64"', r"parameter n \(u64\) takes 8 bytes"),
        ('type = "f32" ', 'type = "i32" ', "pair.scale is declared as i32"),
        ('"in", type = "f32*"', '"in", type = "bf16*"', r"in is declared as bf16\*"),
        ('"in", type = "f32*"', '"in", type = "f64"', "in is declared as f64"),
        (
            '"rows", type = "i32" }, { name = "scale"',
            '"scale", type = "i32" }, { name = "rows"',
            "pair.scale is at byte 0, and the kernel's is at 4",
        ),
        (
            '"in", type = "f32*" }, { name = "out"',
            '"out", type = "f32*" }, { name = "in"',
            "out is number 1, and the kernel's is 2",
        ),
        (', { name = "scale", type = "f32" }', "", "pair.scale, at byte 4, is not declared"),
        ('"i32" }, { name = "scale", type = "f32"', '"u64"', "pair.rows is declared as u64"),
        (', { name = "n", type = "u32" }', "", "has 3 parameters, and the kernel has 4"),
    ],
)
def test_an_untrue_declaration_is_refused_by_name(settle, old, new, message):
    assert old in DECLARED
    with pytest.raises(ValueError, match=message):
        settle(DECLARED.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "warnings"),
    [
        ('"u32"', '"i32"', ["n is declared as i32, and the kernel's is u32"]),
        ('"out", type = "f32*"', '"out", type = "u64"', 1),
        ('"out", type = "f32*"', '"result", type = "void*"', []),
        ('type = "pair"', 'type = "bytes", size = 8', []),
    ],
)
def test_a_declaration_that_passes_the_same_bytes_is_kept(settle, old, new, warnings):
    _, said = settle(DECLARED.replace(old, new))
    assert warnings in (said, len(said))


def test_additions_reach_one_parameter_or_field(settle, stated):
    top = "parameters.out = { align = 8, optional = true }"
    own = 'attributes.t = "u32"\nparameters = { out.align = 16, "pair.rows".type = "{t}" }'
    (given, out, pair, _), _ = settle(top, own)
    assert (given, out) == (stated["plain"][0], P("out", "f32*", optional=True, align=16))
    assert [field.type for field in pair.fields] == ["u32", "f32"]


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ("parameters.uot.align = 16", "names uot, and the kernel has only: in, out, pair, n"),
        ('parameters."pair.row".const = true', "has only: pair.rows, pair.scale"),
        ("parameters.pair.rows.const = true", "unknown key .rows."),
        ("parameters.n.optional = true", r"parameter n \(u32\): only a pointer"),
        ('parameters.out.type = "f16*"', r"out is declared as f16\*, and the kernel's is f32\*"),
        ('parameters.pair.type = "tensor_map"', "takes 128 bytes"),
        ('parameters.out.type = "float*"', "unknown type"),
    ],
)
def test_an_untrue_addition_is_refused(settle, own, message):
    with pytest.raises((ValueError, CubinLoaderError), match=message):
        settle(own=own)
