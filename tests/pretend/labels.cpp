// Lets host memory carry the label of a CUDA device, in a PyTorch that has no such device.
// Autograd insists on a device guard and on an accelerator, and Python can supply neither.

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/FakeGuardImpl.h>

#include <cstring>

namespace {

const c10::Device kHost(c10::kCPU), kDevice(c10::kCUDA, 0);

struct Hooks : at::CUDAHooksInterface {
  bool isBuilt() const override { return true; }
  void init() const override {}
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    auto memory = c10::GetDefaultCPUAllocator()->allocate(bytes);
    memory.unsafe_set_device(kDevice);
    return memory;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};

Allocator allocator;
c10::impl::FakeGuardImpl<c10::kCUDA> guard;
const c10::impl::DeviceGuardImplInterface* other_guard = &guard;
Hooks other_hooks;

}  // namespace

extern "C" {

// Changes places with what PyTorch came with, so a second call undoes the first.
void toggle() {
  other_guard = c10::impl::device_guard_impl_registry[static_cast<size_t>(c10::kCUDA)].exchange(other_guard);
  // PyTorch keeps its hooks in a static object, which is nothing but a table of methods.
  auto* hooks = const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks());
  std::swap(*reinterpret_cast<void**>(hooks), *reinterpret_cast<void**>(&other_hooks));
  c10::SetAllocator(c10::kCUDA, &allocator, 255);
}

void label(c10::TensorImpl* tensor, bool on_device) {
  const auto device = on_device ? kDevice : kHost;
  auto* storage = tensor->storage().unsafeGetStorageImpl();
  storage->_mutable_data_ptr_no_checks().unsafe_set_device(device);
  if (storage->allocator() && storage->resizable()) {
    storage->set_allocator(on_device ? &allocator : c10::GetDefaultCPUAllocator());
  }
  const bool may_change = tensor->allow_tensor_metadata_change();
  tensor->set_allow_tensor_metadata_change(true);
  tensor->set_storage_keep_dtype(tensor->storage());
  tensor->set_allow_tensor_metadata_change(may_change);
  tensor->_change_backend_component_keys(device);
}
}
