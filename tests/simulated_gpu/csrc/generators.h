// Random numbers. As on a GPU, a generator's state is a seed and an offset, and its draws differ from the CPU's.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>

#include <cstring>
#include <tuple>
#include <vector>

#include "devices.h"
#include "pending_copies.h"

namespace simulated_gpu {

class DeviceGenerator final : public c10::GeneratorImpl {
 public:
  explicit DeviceGenerator(DeviceIndex index)
      : GeneratorImpl(Device(kCUDA, index), c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(/*is_cuda=*/true));
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State), "RNG state is wrong size");
    std::memcpy(&state_, bytes.data(), sizeof(State));
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state_, sizeof(State));
    return bytes.getIntrusivePtr();
  }

  // Moves the offset on, and returns a CPU generator from which one kernel draws all its numbers.
  at::Generator next_cpu_generator() {
    std::lock_guard lock(mutex_);
    state_.offset += 4;  // CUDA's offsets are multiples of 4.
    return at::detail::createCPUGenerator(hash_bytes(&state_, sizeof(State)));
  }

 private:
  struct State {
    uint64_t seed;
    uint64_t offset;
  };

  DeviceGenerator* clone_impl() const override {
    auto* clone = new DeviceGenerator(device().index());
    clone->state_ = state_;
    return clone;
  }

  State state_{c10::default_rng_seed_val, 0};
};

inline auto& default_generators = *new std::vector<at::Generator>;

// As on a GPU, each is seeded at random until the program seeds it.
inline void make_default_generators() {
  for (DeviceIndex index = 0; index < device_count; index++) {
    default_generators.emplace_back(at::make_generator<DeviceGenerator>(index)).seed();
  }
}

// native_dropout takes no generator, so its CPU kernel would draw from the host's.
inline std::tuple<at::Tensor, at::Tensor> native_dropout(const at::Tensor& input, double p, std::optional<bool> train) {
  double kept_share = train.value_or(true) ? 1 - p : 1;
  at::Tensor mask = input.new_empty(input.sizes(), input.options().dtype(at::kBool)).bernoulli_(kept_share);
  return {input.mul(mask).mul_(kept_share > 0 ? 1 / kept_share : 0), mask};
}

}  // namespace simulated_gpu
