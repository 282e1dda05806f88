// The allocations of device memory and pinned memory, and the way from a tensor to its bytes.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>

#include <map>
#include <optional>
#include <set>

#include "races.h"

namespace simulated_gpu {

using at::Tensor;

struct Block {
  char* data;
  size_t size;
  std::optional<StreamKey> stream;         // The stream that allocated it. Pinned memory has none.
  std::set<StreamKey> recorded_streams{};  // Those named to record_stream.
  double reusable_at = 0;                  // When they are done with it, once it is freed.
  AccessLog accesses{};
};

// The blocks in use, by address.
inline auto& live_blocks = *new std::map<const char*, Block*>;

// The block in use that holds this address, if any. Needs the state locked.
inline Block* block_at(const void* address) {
  auto next = live_blocks.upper_bound(static_cast<const char*>(address));
  if (next == live_blocks.begin()) {
    return nullptr;
  }
  Block* block = std::prev(next)->second;
  return address < block->data + block->size ? block : nullptr;
}

inline char* data_of(const c10::Storage& storage) {
  return static_cast<char*>(storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get());
}

// The smallest storage that holds this tensor.
inline size_t bytes_needed_by(const Tensor& tensor) {
  if (tensor.numel() == 0) {
    return 0;
  }
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
}

// FSDP frees a tensor's storage and keeps the tensor. Using it then must raise, not crash the process.
inline void check_storage_holds(const Tensor& tensor) {
  TORCH_CHECK(bytes_needed_by(tensor) <= tensor.storage().nbytes(),
              "CUDA error: an illegal memory access: this tensor's storage was freed");
}

// Every byte from a tensor's first element to its last.
inline Span span_of(const Tensor& tensor, bool writes) {
  if (tensor.numel() == 0) {
    return {nullptr, nullptr, writes};
  }
  check_storage_holds(tensor);
  char* data = data_of(tensor.storage());
  return {data + tensor.storage_offset() * tensor.itemsize(), data + bytes_needed_by(tensor), writes};
}

}  // namespace simulated_gpu
