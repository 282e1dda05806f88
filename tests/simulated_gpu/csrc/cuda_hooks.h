// The object that torch's device-independent code asks whatever it needs to know about CUDA.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>

#include "allocators.h"
#include "generators.h"

namespace simulated_gpu {

// While this is set, torch.Generator("cuda:0") is that device's default generator. Python has no other way to it.
inline bool hand_out_default_generators = false;

// It can have no data members: see install_cuda_hooks.
struct CUDAHooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count > 0; }
  bool hasCUDA() const override { return device_count > 0; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  std::string showConfig() const override { return "  - Simulated CUDA devices\n"; }

  int getNumGPUs() const override { return device_count; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex current_device() const override { return simulated_gpu::current_device; }
  DeviceIndex getCurrentDevice() const override { return simulated_gpu::current_device; }
  void deviceSynchronize(DeviceIndex index) const override { synchronize_device(resolve(index)); }

  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  at::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }

  Device getDeviceFromPtr(void* address) const override {
    std::lock_guard lock(state_mutex);
    Block* block = block_at(address);
    return {kCUDA, block && block->stream ? block->stream->device : simulated_gpu::current_device};
  }

  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generators[resolve(index)];
  }

  at::Generator getNewGenerator(DeviceIndex index) const override {
    return hand_out_default_generators ? getDefaultGenerator(index) : at::make_generator<DeviceGenerator>(index);
  }
};

// torch makes its hooks object while it is imported and keeps it for good, so ours is built at the same address.
inline void install_cuda_hooks() {
  static_assert(sizeof(CUDAHooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) CUDAHooks;
}

}  // namespace simulated_gpu
