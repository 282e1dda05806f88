// CPU tensors on the same bytes as device tensors. They are how torch's CPU code gets to work on the device.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>

#include <functional>
#include <unordered_map>
#include <vector>

#include "allocators.h"

namespace simulated_gpu {

using c10::DispatchKey;
using c10::IValue;
using torch::jit::Stack;

// Applies a function to an argument or result that is a tensor, or to each tensor in it if it is a list.
inline IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor()) {
    return function(value.toTensor());
  }
  if (!value.isList()) {
    return value;
  }
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const IValue& item : value.toListRef()) {
    mapped.push_back(map_tensors(item, function));
  }
  return mapped;
}

// While one exists, operators are neither autocast nor differentiated. The device operator has been through both.
struct BelowAutograd {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autocast_dispatch_keyset |
                                           c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

inline void call_cpu_kernel(const c10::OperatorHandle& op, Stack* stack) {
  BelowAutograd below_autograd;
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

// The aliases for one call of an operator. Tensors that share a storage get aliases that share one too, so that the
// CPU kernel's checks for overlap still work.
class HostAliases {
 public:
  // The alias of a device tensor. Any other tensor is returned as it is.
  Tensor to_host(const Tensor& tensor) {
    if (!tensor.defined() || !tensor.is_cuda()) {
      return tensor;
    }
    Tensor& alias = alias_of_[tensor.unsafeGetTensorImpl()];
    if (!alias.defined()) {
      alias = view_like(tensor, host_storage_of(tensor.storage()), DispatchKey::CPU);
      original_of_[alias.unsafeGetTensorImpl()] = tensor;
      pairs_.emplace_back(tensor, alias);
    }
    return alias;
  }

  // The device tensor behind an alias. Any other tensor is returned as it is.
  Tensor original_of(const Tensor& tensor) const {
    auto found = original_of_.find(tensor.unsafeGetTensorImpl());
    return found == original_of_.end() ? tensor : found->second;
  }

  // Turns a CPU kernel's result into a device tensor. One in new memory is copied, and that write joins `spans`.
  Tensor to_device(const Tensor& result, std::vector<Span>& spans) {
    if (!result.defined() || !result.is_cpu()) {
      return result;
    }
    if (Tensor original = original_of(result); original.is_cuda()) {
      return original;
    }
    TORCH_CHECK_NOT_IMPLEMENTED(result.layout() == at::kStrided && !result.is_nested(),
                                "The simulated GPU has only dense tensors.");
    c10::Storage& storage = device_storages_[result.storage().unsafeGetStorageImpl()];
    if (!storage) {
      size_t bytes = result.storage().nbytes();
      storage = device_storage(bytes);
      std::copy_n(data_of(result.storage()), bytes, data_of(storage));
      spans.push_back({data_of(storage), data_of(storage) + bytes, true});
    }
    return view_like(result, storage, DispatchKey::CUDA);
  }

  // A kernel that resizes an `out=` argument changes only the alias, and may move it to new host memory.
  void apply_resizes() {
    for (const auto& [tensor, alias] : pairs_) {
      size_t bytes = alias.storage().nbytes();
      if (bytes > 0 && data_of(alias.storage()) != data_of(tensor.storage())) {
        if (tensor.storage().nbytes() < bytes) {
          resize_storage(tensor.storage().unsafeGetStorageImpl(), bytes);
        }
        std::copy_n(data_of(alias.storage()), bytes, data_of(tensor.storage()));
      }
      if (tensor.sizes() != alias.sizes() || tensor.strides() != alias.strides()) {
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
      }
    }
  }

 private:
  static Tensor view_like(const Tensor& model, c10::Storage storage, DispatchKey key) {
    auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), model.dtype());
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
    tensor._set_conj(model.is_conj());
    tensor._set_neg(model.is_neg());
    return tensor;
  }

  c10::Storage host_storage_of(const c10::Storage& storage) {
    c10::Storage& on_host = host_storages_[storage.unsafeGetStorageImpl()];
    if (!on_host) {
      c10::DataPtr not_owned(data_of(storage), Device(kCPU));
      on_host = c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(not_owned),
                             c10::GetCPUAllocator(), /*resizable=*/true);
      device_storages_[on_host.unsafeGetStorageImpl()] = storage;
    }
    return on_host;
  }

  std::vector<std::pair<Tensor, Tensor>> pairs_;  // Each device tensor with its alias, in the order of the arguments.
  std::unordered_map<c10::TensorImpl*, Tensor> alias_of_;
  std::unordered_map<c10::TensorImpl*, Tensor> original_of_;
  std::unordered_map<c10::StorageImpl*, c10::Storage> host_storages_;    // By device storage.
  std::unordered_map<c10::StorageImpl*, c10::Storage> device_storages_;  // By host storage.
};

}  // namespace simulated_gpu
