// Puts the simulator's parts where torch looks for those of CUDA.
#pragma once

#include <pthread.h>
#include <torch/library.h>

#include "collectives.h"
#include "copies.h"
#include "cpu_kernels.h"
#include "cuda_hooks.h"
#include "memory_kernels.h"
#include "streams.h"

namespace simulated_gpu {

// Their CPU kernels touch no data, and serve any device.
inline const OperatorNames METADATA_OPERATORS = {
    "aten::_reshape_alias", "aten::as_strided", "aten::is_set_to",       "aten::set_",
    "aten::unfold",         "aten::view",       "aten::view_as_complex", "aten::view_as_real"};

// They have one kernel for all devices, which would look for cuDNN if it saw device tensors.
inline const OperatorNames CONVOLUTION_OPERATORS = {"aten::convolution", "aten::convolution_backward"};

// Never destroyed, because that would take its kernels out again.
inline torch::Library& new_cuda_library(const char* name_space) {
  return *new torch::Library(torch::Library::IMPL, name_space, DispatchKey::CUDA, __FILE__, __LINE__);
}

inline void register_own_kernels() {
  torch::Library& aten = new_cuda_library("aten");
  aten.impl("empty.memory_format", TORCH_FN(empty));
  aten.impl("empty_strided", TORCH_FN(empty_strided));
  aten.impl("resize_", TORCH_FN(resize));
  aten.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  aten.impl("set_", TORCH_FN(set_empty_storage));
  aten.impl("record_stream", TORCH_FN(record_stream));
  aten.impl("native_dropout", TORCH_FN(native_dropout));
  aten.impl("copy_", TORCH_FN(copy));
}

// Gives a CUDA kernel to each operator that has a CPU kernel and, so far, no CUDA kernel.
inline void register_cpu_kernels() {
  using torch::CppFunction;
  torch::Library& aten = new_cuda_library("aten");
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findOp(name);
    if (!op || !name.name.starts_with("aten::") || op->hasKernelForDispatchKey(DispatchKey::CUDA)) {
      continue;
    }
    if (!op->hasKernelForDispatchKey(DispatchKey::CPU) && !CONVOLUTION_OPERATORS.contains(name.name)) {
      continue;
    }
    auto kernel = METADATA_OPERATORS.contains(name.name) ? CppFunction::makeFromBoxedFunction<&run_on_metadata>()
                                                         : CppFunction::makeFromBoxedFunction<&run_on_cpu>();
    aten.impl(c10::toString(name).c_str(), std::move(kernel));
  }
  new_cuda_library("_").fallback(CppFunction::makeFromBoxedFunction<&run_on_cpu>());  // Other packages' operators.
}

inline void register_collectives() {
  // These replace kernels that torch has, and it would warn of each.
  struct IgnoreWarnings final : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } ignore_warnings;
  c10::WarningUtils::WarningHandlerGuard guard(&ignore_warnings);

  torch::Library& collectives = new_cuda_library("c10d");
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findOp(name);
    if (op && name.name.starts_with("c10d::") && op->hasKernelForDispatchKey(DispatchKey::CPU) &&
        op->hasKernelForDispatchKey(DispatchKey::CUDA)) {
      collectives.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_collective>());
    }
  }
  c10d::TimerRegistry()->Register(kCUDA, [](Device) { return std::make_unique<NoTimer>(); });
}

// If another thread held the lock during a fork, nobody would ever release it in the child.
inline void hold_state_during_forks() {
  auto unlock = [] { state_mutex.unlock(); };
  pthread_atfork([] { state_mutex.lock(); }, unlock, unlock);
}

inline void install(DeviceIndex count) {
  device_count = count;
  make_default_generators();
  install_cuda_hooks();
  c10::impl::registerDeviceGuard(kCUDA, new DeviceGuardImpl);
  c10::SetAllocator(kCUDA, &device_allocator);
  register_own_kernels();
  register_cpu_kernels();
  register_collectives();
  hold_state_during_forks();
}

}  // namespace simulated_gpu
