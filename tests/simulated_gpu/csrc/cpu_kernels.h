// Runs an operator's CPU kernel on device tensors, with the checks and the waits that its CUDA kernel has.
#pragma once

#include <optional>
#include <set>
#include <string>

#include "generators.h"
#include "host_aliases.h"

namespace simulated_gpu {

using OperatorNames = std::set<std::string>;

// The host waits for these, because it needs their result or its size.
inline const OperatorNames WAITING_OPERATORS = {"aten::_unique",
                                                "aten::_unique2",
                                                "aten::bincount",
                                                "aten::equal",
                                                "aten::masked_select",
                                                "aten::nonzero",
                                                "aten::unique_consecutive",
                                                "aten::unique_dim",
                                                "aten::unique_dim_consecutive"};

// Their second argument is a list of indices, which may be on the host.
inline const OperatorNames INDEXING_OPERATORS = {"aten::index", "aten::_index_put_impl_"};

// They take their lengths from the host.
inline const OperatorNames CTC_OPERATORS = {"aten::_ctc_loss", "aten::_ctc_loss_backward"};

// The overloads that refuse even a CPU tensor of zero dimensions. install.py fills it.
inline auto& strict_operators = *new OperatorNames;

// One call of an operator. It replaces the arguments at the top of the stack with the results.
class KernelCall {
 public:
  KernelCall(const c10::OperatorHandle& op, Stack* stack)
      : op_(op),
        name_(op.schema().name()),
        parameters_(op.schema().arguments()),
        stack_(*stack),
        first_(stack->size() - parameters_.size()) {}

  void run() {
    check_not_in_bad_fork();
    std::optional<std::string> wait = cause_of_host_wait();
    move_arguments_to_host();
    OnDevice on_device(checked_device().index());
    replace_generators();
    std::optional<at::ScalarType> result_type = adapt_mixed_precision_softmax();

    call_cpu_kernel(op_, &stack_);

    if (result_type) {
      stack_.back() = stack_.back().toTensor().to(*result_type);
    }
    move_results_to_device();
    launch_kernel(current_device, name_.c_str(), spans_);
    if (wait) {
      synchronize_stream(current_stream(current_device), *wait);
    }
  }

 private:
  IValue& argument(size_t position) const { return stack_[first_ + position]; }

  bool is_written(size_t position) const {
    const c10::AliasInfo* alias_info = parameters_[position].alias_info();
    return alias_info && alias_info->isWrite();
  }

  // ---- Waits

  std::optional<std::string> cause_of_host_wait() const {
    if (name_ == "aten::_local_scalar_dense") {
      return "item";
    }
    if (WAITING_OPERATORS.contains(name_)) {
      return name_.substr(std::strlen("aten::"));
    }
    if (name_ == "aten::repeat_interleave" && stack_.back().isNone()) {
      return "repeat_interleave";  // No output_size.
    }
    if (INDEXING_OPERATORS.contains(name_)) {
      return cause_of_indexing_wait();
    }
    return std::nullopt;
  }

  // Indices on the host are copied to the device first, and a mask goes through nonzero.
  std::optional<std::string> cause_of_indexing_wait() const {
    std::optional<std::string> cause;
    map_tensors(argument(1), [&](const Tensor& index) {
      if (!index.defined()) {
        return index;
      }
      if (index.is_cpu() && index.dim() > 0) {
        cause = "indexing with a host tensor";
      } else if (index.scalar_type() == at::kBool && !is_masked_fill()) {
        cause = "indexing with a mask";
      }
      return index;
    });
    return cause;
  }

  // torch turns `x[mask] = 0` into masked_fill_, which does not wait.
  bool is_masked_fill() const {
    if (name_ != "aten::_index_put_impl_") {
      return false;
    }
    bool accumulates = argument(3).toBool();
    return argument(2).toTensor().is_cpu() && !accumulates;
  }

  // ---- Arguments

  void move_arguments_to_host() {
    for (size_t position = 0; position < parameters_.size(); position++) {
      IValue& value = argument(position);
      if (value.isDevice() && value.toDevice().is_cuda()) {
        device_ = Device(kCUDA, resolve(value.toDevice().index()));
        value = Device(kCPU);
      }
      value = map_tensors(value, [&](const Tensor& tensor) {
        if (tensor.defined()) {
          note_tensor(tensor, position);
        }
        return aliases_.to_host(tensor);
      });
    }
  }

  void note_tensor(const Tensor& tensor, size_t position) {
    if (!tensor.is_cuda()) {
      if (!accepts_from_host(tensor, position)) {
        wrong_device_ = tensor.device();
      }
      return;
    }
    if (!device_) {
      device_ = tensor.device();
    } else if (*device_ != tensor.device()) {
      wrong_device_ = tensor.device();
    }
    if (is_written(position)) {
      check_storage_holds(tensor);
      written_.push_back(tensor);  // Its span is taken afterwards, since the kernel may resize it.
    } else {
      spans_.push_back(span_of(tensor, false));
    }
  }

  bool accepts_from_host(const Tensor& tensor, size_t position) const {
    bool is_index = position == 1 && INDEXING_OPERATORS.contains(name_);
    bool is_skipped_by_cat = name_ == "aten::cat" && tensor.dim() == 1 && tensor.numel() == 0;
    if (is_index || is_skipped_by_cat || CTC_OPERATORS.contains(name_)) {
      return true;
    }
    if (tensor.dim() > 0 || is_written(position)) {
      return false;
    }
    // A CPU tensor of zero dimensions counts as a number. Strict operators check only their positional arguments.
    return parameters_[position].kwarg_only() || !strict_operators.contains(c10::toString(op_.operator_name()));
  }

  Device checked_device() const {
    // With no device among the arguments, only a generator can have led torch here.
    TORCH_CHECK(device_, "Expected a 'cpu' device type for generator but found 'cuda'");
    TORCH_CHECK(!wrong_device_, "Expected all tensors to be on the same device, but found at least two devices, ",
                *device_, " and ", *wrong_device_, "! (in ", name_, ")");
    return *device_;
  }

  void replace_generators() {
    for (size_t position = 0; position < parameters_.size(); position++) {
      if (parameters_[position].name() != "generator") {
        continue;
      }
      IValue& value = argument(position);
      at::Generator generator = value.isNone() ? default_generators[current_device] : value.toGenerator();
      TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found '",
                  generator.device().type(), "'");
      value = generator.get<DeviceGenerator>()->next_cpu_generator();
    }
  }

  // Only CUDA's softmax takes half and gives float, so the CPU's runs in float throughout.
  // Returns the type to which the result must be cast, if any.
  std::optional<at::ScalarType> adapt_mixed_precision_softmax() {
    if (name_ == "aten::_softmax" || name_ == "aten::_log_softmax") {
      IValue& half_to_float = argument(2);
      if (half_to_float.toBool()) {
        argument(0) = argument(0).toTensor().to(at::kFloat);
        half_to_float = false;
      }
    } else if (name_.ends_with("softmax_backward_data") && parameters_.size() == 4) {  // Not the `out=` overload.
      IValue& input_type = argument(3);
      return std::exchange(input_type, argument(0).toTensor().scalar_type()).toScalarType();
    }
    return std::nullopt;
  }

  // ---- Results

  void move_results_to_device() {
    if (!written_.empty()) {
      aliases_.apply_resizes();
    }
    for (const Tensor& tensor : written_) {
      spans_.push_back(span_of(tensor, true));
    }
    // HostAliases knows storages by their address, so none may be freed before all are moved.
    const Stack host_results(stack_.begin() + first_, stack_.end());
    for (size_t position = 0; position < host_results.size(); position++) {
      stack_[first_ + position] =
          map_tensors(host_results[position], [&](const Tensor& result) { return aliases_.to_device(result, spans_); });
    }
  }

  const c10::OperatorHandle& op_;
  const std::string& name_;  // Without the overload, such as "aten::add".
  const std::vector<c10::Argument>& parameters_;
  Stack& stack_;
  const size_t first_;  // Where on the stack the arguments begin, and later the results.

  std::optional<Device> device_;
  std::optional<Device> wrong_device_;
  HostAliases aliases_;
  std::vector<Tensor> written_;
  std::vector<Span> spans_;
};

inline void run_on_cpu(const c10::OperatorHandle& op, Stack* stack) { KernelCall(op, stack).run(); }

// For a CPU kernel that touches no data, and so can be given the device tensors themselves.
inline void run_on_metadata(const c10::OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

}  // namespace simulated_gpu
