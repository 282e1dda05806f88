// The operators that allocate a tensor's memory or swap it for other memory. No CPU kernel can stand in for them.
#pragma once

#include <ATen/EmptyTensor.h>

#include "allocators.h"

namespace simulated_gpu {

constexpr c10::DispatchKeySet CUDA_KEYS(c10::DispatchKey::CUDA);

inline DeviceIndex device_to_allocate_on(std::optional<Device> device, std::optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  return device ? device->index() : current_device;
}

inline Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                    std::optional<Device> device, std::optional<bool> pin_memory,
                    std::optional<at::MemoryFormat> format) {
  OnDevice on_device(device_to_allocate_on(device, pin_memory));
  return at::detail::empty_generic(size, &device_allocator, CUDA_KEYS, c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                            std::optional<at::Layout>, std::optional<Device> device, std::optional<bool> pin_memory) {
  OnDevice on_device(device_to_allocate_on(device, pin_memory));
  return at::detail::empty_strided_generic(size, stride, &device_allocator, CUDA_KEYS, c10::dtype_or_default(dtype));
}

inline void grow_storage_to_fit(const Tensor& self) {
  size_t needed = bytes_needed_by(self);
  if (needed > self.storage().nbytes()) {
    resize_storage(self.storage().unsafeGetStorageImpl(), needed);
  }
}

inline const Tensor& resize(const Tensor& self, c10::IntArrayRef size, std::optional<at::MemoryFormat> format) {
  if (self.sizes() != size) {
    self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  }
  if (format) {
    self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  }
  grow_storage_to_fit(self);
  return self;
}

inline Tensor& set_storage(Tensor& self, c10::Storage storage, int64_t offset, c10::IntArrayRef size,
                           c10::IntArrayRef stride) {
  TORCH_CHECK(storage.device() == self.device(), "Attempted to set the storage of a tensor on device \"", self.device(),
              "\" to a storage on different device \"", storage.device(), "\".");
  c10::TensorImpl* impl = self.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  if (stride.size() == size.size()) {
    impl->set_sizes_and_strides(size, stride);
  } else {
    impl->set_sizes_contiguous(size);
  }
  grow_storage_to_fit(self);
  return self;
}

inline Tensor& set_empty_storage(Tensor& self) {
  OnDevice on_device(self.device().index());
  return set_storage(self, device_storage(0), 0, {0}, {1});
}

inline void record_stream(Tensor& self, c10::Stream stream) {
  device_allocator.recordStream(self.storage().data_ptr(), stream);
}

}  // namespace simulated_gpu
