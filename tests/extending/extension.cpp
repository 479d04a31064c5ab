// Few headers, so that it builds in seconds.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

static at::Tensor muladd(const at::Tensor& a, const at::Tensor& b, double c) {
  const at::Tensor left = a.contiguous(), right = b.contiguous();
  at::Tensor result = at::empty(a.sizes(), a.options());
  for (int64_t i = 0; i < result.numel(); i++) {
    result.data_ptr<double>()[i] = left.data_ptr<double>()[i] * right.data_ptr<double>()[i] + c;
  }
  return result;
}

TORCH_LIBRARY(native, m) {
  m.def("muladd(Tensor a, Tensor b, float c=0.0) -> Tensor");
}

TORCH_LIBRARY_IMPL(native, CPU, m) {
  m.impl("muladd", &muladd);
}

// The kernel of an op that a class defines.
TORCH_LIBRARY_IMPL(half_native, CPU, m) {
  m.impl("muladd", &muladd);
}
