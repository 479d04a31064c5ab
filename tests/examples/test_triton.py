"""The Triton kernels: on a GPU, and in Triton's interpreter, which must be chosen before Triton is imported."""

import importlib.util

import pytest
import torch
import torch.nn.functional as F
from fusedops import AddRMSNorm, RMSNorm, Rotary, SwiGLU, backends
from torch.testing import assert_close

import declop

from ..support import run_python
from .references import assert_same_function, norm_by_torch, norm_in_place, outcome, rotary_pair, strided

pytestmark = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")


def compare_with_torch(device):
    launched, module = set(), backends.load_triton()
    launch = module._launch
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "_launch", lambda kernel, *rest: launched.add(kernel) or launch(kernel, *rest))
        for dtype, tolerance in [(torch.float32, 2e-5), (torch.float16, 1e-2)]:
            angles = strided(5, 9).to(device, dtype)
            for fused, plain, shapes in [
                (norm_in_place, norm_by_torch, [(3, 7, 19), (3, 7, 19), (19,)]),
                (norm_in_place, norm_by_torch, [(0, 4), (0, 4), (4,)]),
                (lambda x, w: (RMSNorm.apply(x, w),), lambda x, w: (F.rms_norm(x, [19], w, 1e-6),), [(21, 19), (19,)]),
                (rotary_pair(angles)[0], rotary_pair(angles.float())[1], [(2, 5, 3, 18), (2, 5, 1, 18)]),
                (lambda g, u: (SwiGLU.apply(g, u),), lambda g, u: (F.silu(g) * u,), [(3, 700), (3, 700)]),
            ]:
                inputs = [strided(*shape, dtype=dtype).to(device) for shape in shapes]
                found, cotangents = outcome(fused, inputs)
                expected = outcome(plain, [t.float() for t in inputs], [t.float() for t in cotangents])[0]
                assert_close(found, expected, check_dtype=False, atol=tolerance, rtol=tolerance)
    assert len(launched) == 5
    inputs = [torch.randn(shape, device=device) for shape in [(40, 19), (40, 19), 19]]
    with declop.use(AddRMSNorm, "ordered_backward"):
        assert_same_function(norm_in_place, norm_by_torch, *inputs, atol=1e-4, rtol=1e-4)
    for op in (AddRMSNorm, Rotary, SwiGLU):
        slow = ["values", "sizes"] if device == "cpu" else []  # in the interpreter
        declop.testing.check(op, *next(op().samples(torch.device(device))), skip=slow)


def test_in_the_interpreter():
    source = f"import torch, {__name__} as tests; torch.manual_seed(0); tests.compare_with_torch('cpu')"
    run_python(source=source, env={"TRITON_INTERPRET": "1"}, fresh=True)


def test_the_kernels_compile_for_a_gpu(monkeypatch, tmp_path):
    """The interpreter accepts code that the compiler refuses. Compiling needs no GPU."""
    import triton
    from triton.backends.compiler import GPUTarget

    module, binaries = backends.load_triton(), []
    if not isinstance(module._swiglu, triton.JITFunction) or torch.version.cuda is None:
        pytest.skip("needs Triton's compiler for CUDA")

    def compile_only(kernel, programs, *arguments):
        types = {torch.float32: "*fp32", torch.bfloat16: "*bf16", int: "i32", float: "fp32", bool: "i1"}
        values = dict(zip(kernel.arg_names, arguments, strict=True))
        constants = {name: value for name, value in values.items() if name.isupper()}
        signature = {name: types[getattr(value, "dtype", type(value))] for name, value in values.items()}
        source = triton.compiler.ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
        binaries.append(triton.compile(source, GPUTarget("cuda", 80, 32)).asm["cubin"])

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(module, "_launch", compile_only)
    x = torch.zeros(2, 3, 4, 6, dtype=torch.bfloat16)
    weight, rstd = x[0, 0, 0], x[..., 0].float()
    module.add_rms_norm(x, x, weight, 1e-6, x, rstd)
    for atomic in (False, True):
        module.add_rms_norm_backward(x, x, x, weight, rstd, atomic)
    module.add_rms_norm(None, x, weight, 1e-6, x, rstd)
    module.add_rms_norm_backward(x, None, x, weight, rstd, False)
    module.rotate(x, x[0, :, 0, :3], x[0, :, 0, :3])
    module.swiglu(x, x, x)
    module.swiglu_backward(x, x, x)
    assert [binary[:4] for binary in binaries] == 8 * [b"\x7fELF"]


@pytest.mark.cuda
def test_on_a_gpu():
    compare_with_torch("cuda")
