// The C++ half of the simulated accelerator: a PrivateUse1 backend whose memory is the host's. See simulated.py.
// Views, copies and allocation are written here, and every other op runs its CPU kernel through `fallback`.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

namespace {
using namespace at;
constexpr auto SIM = DeviceType::PrivateUse1;
thread_local DeviceIndex current = 0;
thread_local int on_device = 0;  // the copies that the fallback makes are not the program's
std::atomic<int> syncs{0}, capturing{0}, no_float64{0};
struct OnDevice { OnDevice() { ++on_device; } ~OnDevice() { --on_device; } };
void host_waits() {
  if (on_device) return;
  ++syncs;
  TORCH_CHECK(!capturing, "sim error: operation not permitted when stream is capturing");
}

struct Memory final : Allocator {
  DataPtr allocate(size_t n) override { void* p = c10::alloc_cpu(n); return {p, p, c10::free_cpu, Device(SIM, current)}; }
  DeleterFnPtr raw_deleter() const override { return c10::free_cpu; }
  void copy_data(void* to, const void* from, size_t n) const override { memcpy(to, from, n); }
} memory;
REGISTER_ALLOCATOR(SIM, &memory)

struct Guard final : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return SIM; }
  Device exchangeDevice(Device d) const override { auto old = getDevice(); setDevice(d); return old; }
  Device getDevice() const override { return {SIM, current}; }
  void setDevice(Device d) const override { uncheckedSetDevice(d); }
  void uncheckedSetDevice(Device d) const noexcept override { if (d.has_index()) current = d.index(); }
  Stream getStream(Device d) const override { return Stream(Stream::DEFAULT, d.has_index() ? d : getDevice()); }
  Stream getDefaultStream(Device d) const override { return getStream(d); }
  Stream exchangeStream(Stream s) const override { return s; }
  DeviceIndex deviceCount() const noexcept override { return 2; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(const DeviceIndex) const override { host_waits(); }
  void recordDataPtrOnStream(const DataPtr&, const Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard)

void resize_bytes(const Storage& s, size_t n) {
  c10::DeviceGuard guard(s.device());
  auto fresh = memory.allocate(n);
  if (s.data() && n) memcpy(fresh.get(), s.data(), std::min(n, s.nbytes()));
  s.set_data_ptr_noswap(std::move(fresh));
  s.set_nbytes(n);
}
struct Hooks final : PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  void resizePrivateUse1Bytes(const Storage& s, size_t n) const override { resize_bytes(s, n); }
};
bool hooked = (RegisterPrivateUse1HooksInterface(new Hooks), true);

const DispatchKeySet KEYS(DispatchKey::PrivateUse1);
ScalarType allowed(std::optional<ScalarType> t) {
  TORCH_CHECK_TYPE(!no_float64 || t != kDouble, "Cannot convert a sim Tensor to float64 dtype");
  return c10::dtype_or_default(t);
}
Tensor sim_empty(IntArrayRef size, std::optional<ScalarType> t, std::optional<Layout>, std::optional<Device> d,
                 std::optional<bool>, std::optional<MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(d);
  return at::detail::empty_generic(size, &memory, KEYS, allowed(t), format);
}
Tensor sim_strided(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> t, std::optional<Layout>,
                   std::optional<Device> d, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(d);
  return at::detail::empty_strided_generic(size, stride, &memory, KEYS, allowed(t));
}
void grow(const Tensor& t) {
  size_t n = at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.itemsize(), t.storage_offset());
  if (n > t.storage().nbytes()) resize_bytes(t.storage(), n);
}
const Tensor& sim_resize(const Tensor& t, IntArrayRef size, std::optional<MemoryFormat> format) {
  if (t.sizes() != size) t.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  if (format) t.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return grow(t), t;
}
Tensor& sim_set(Tensor& t, Storage s, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  auto* impl = t.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(s);
  stride.empty() ? impl->set_sizes_contiguous(size) : impl->set_sizes_and_strides(size, stride);
  impl->set_storage_offset(offset);
  return grow(t), t;
}
Tensor host(const Tensor& t) {
  if (t.is_cpu()) return t;
  auto view = at::from_blob(t.data_ptr(), t.sizes(), t.strides(), TensorOptions(t.dtype()));
  view._set_conj(t.is_conj()), view._set_neg(t.is_neg());
  return view;
}
Tensor sim_copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (from.is_cpu() != to.is_cpu() && !non_blocking) host_waits();
  if (to.numel()) host(to).copy_(host(from));
  return to;
}
Tensor sim_copy_resize(const Tensor& from, const Tensor& to) { return sim_copy(from, to.resize_(from.sizes()), true); }
Scalar sim_item(const Tensor& t) { return host_waits(), host(t).item(); }

Generator generators[] = {at::detail::createCPUGenerator(0), at::detail::createCPUGenerator(0)};
Generator generator(int64_t index) { return generators[index]; }

void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto& name = schema.name();
  auto* args = &*(stack->end() - schema.arguments().size());
  std::optional<Device> device;
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    if (!args[i].isTensor() || !args[i].toTensor().defined()) continue;
    const auto& t = args[i].toTensor();
    if (t.is_cpu() && t.dim() == 0 && !schema.arguments()[i].alias_info()) continue;
    TORCH_CHECK(!device || *device == t.device(), "Expected all tensors to be on the same device, but found ", *device,
                " and ", t.device(), " in ", name);
    device = t.device();
  }
  c10::OptionalDeviceGuard guard(device);
  for (size_t i = 0; i < schema.arguments().size(); ++i)
    if (schema.arguments()[i].name() == "generator" && args[i].isNone()) args[i] = generators[current];
  if (name == "aten::equal" || name == "aten::nonzero" || name == "aten::masked_select") host_waits();
  OnDevice inside;
  native::cpu_fallback(op, stack);
}

TORCH_LIBRARY(simdevice, m) { m.def("generator", generator); }
TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>()); }
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  KERNEL_PRIVATEUSEONE(mm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(matmul, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
}
TORCH_LIBRARY_IMPL(aten, Conjugate, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", sim_empty);
  m.impl("empty_strided", sim_strided);
  m.impl("resize_", sim_resize);
  m.impl("set_.source_Storage_storage_offset", sim_set);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(native::set_));
  m.impl("set_.source_Tensor", native::set_tensor_);
  m.impl("_copy_from", sim_copy);
  m.impl("_copy_from_and_resize", sim_copy_resize);
  m.impl("_local_scalar_dense", sim_item);
  m.impl("as_strided", native::as_strided_tensorimpl);
  m.impl("view", native::view);
  m.impl("_reshape_alias", native::_reshape_alias);
  m.impl("unfold", native::unfold);
  m.impl("view_as_real", native::view_as_real);
  m.impl("view_as_complex", native::view_as_complex);
}
}  // namespace

extern "C" {
int sim_syncs() { return syncs; }
void sim_no_float64(int on) { no_float64 = on; }
int sim_capturing(int on) { if (on >= 0) capturing = on; return capturing; }
int sim_device(int index) { int old = current; if (index >= 0) current = index; return old; }
}
