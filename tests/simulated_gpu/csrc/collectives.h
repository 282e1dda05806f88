// Collectives on device tensors. The CPU build of gloo has none, so it is given CPU aliases. Each collective counts as
// one kernel on the current stream.
#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "host_aliases.h"

namespace simulated_gpu {

inline IValue originals_of(const IValue& value, const HostAliases& aliases) {
  return map_tensors(value, [&](const Tensor& tensor) { return aliases.original_of(tensor); });
}

// gloo's work, with the device tensors as its results. Given the aliases, DDP would copy its gradients from the host.
class DeviceWork final : public c10d::Work {
 public:
  DeviceWork(c10::intrusive_ptr<c10d::Work> on_host, std::shared_ptr<HostAliases> aliases)
      : on_host_(std::move(on_host)), aliases_(std::move(aliases)) {}

  bool wait(std::chrono::milliseconds timeout) override { return on_host_->wait(timeout); }
  bool isCompleted() override { return on_host_->isCompleted(); }
  int sourceRank() const override { return on_host_->sourceRank(); }
  std::vector<Tensor> result() override { return originals_of(on_host_->result(), *aliases_).toTensorVector(); }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = on_host_->getFuture();
    return future->then(
        [aliases = aliases_](c10::ivalue::Future& done) { return originals_of(done.value(), *aliases); },
        future->elementType());
  }

 private:
  c10::intrusive_ptr<c10d::Work> on_host_;
  std::shared_ptr<HostAliases> aliases_;
};

// A group that gives CPU tensors to the backend which `group` has for CUDA. `group` itself may refuse them.
inline c10::intrusive_ptr<c10d::ProcessGroup> group_for_aliases(c10d::ProcessGroup& group) {
  auto backend = group.getBackend(kCUDA);
  auto on_host = c10::make_intrusive<c10d::ProcessGroup>(group.getRank(), group.getSize());
  on_host->setBoundDeviceId(backend->getBoundDeviceId());
  on_host->setBackend(kCPU, c10d::ProcessGroup::GLOO, backend);
  return on_host;
}

// These gather into one tensor or scatter from one. NCCL asks only that the numbers of elements fit, and SyncBatchNorm
// relies on that. gloo splits the first dimension, so it gets flat aliases.
inline bool ignores_shapes(const std::string& collective) {
  return collective == "c10d::_allgather_base_" || collective == "c10d::_reduce_scatter_base_";
}

inline void run_collective(const c10::OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  const size_t first = stack->size() - schema.arguments().size();
  auto aliases = std::make_shared<HostAliases>();
  std::optional<DeviceIndex> device;
  std::vector<Span> spans;

  for (size_t position = 0; position < schema.arguments().size(); position++) {
    const std::string& parameter = schema.arguments()[position].name();
    IValue& argument = (*stack)[first + position];
    if (parameter == "process_group") {
      argument = group_for_aliases(*argument.toCustomClass<c10d::ProcessGroup>());
    }
    // The schemas of collectives do not mark what they write, so we go by the names.
    bool writes = !parameter.starts_with("input") && schema.name() != "c10d::send";
    argument = map_tensors(argument, [&](const Tensor& tensor) {
      if (!tensor.defined() || !tensor.is_cuda()) {
        return tensor;
      }
      device = device.value_or(tensor.device().index());
      spans.push_back(span_of(tensor, writes));
      Tensor alias = aliases->to_host(tensor);
      if (ignores_shapes(schema.name()) && alias.is_contiguous()) {
        alias.unsafeGetTensorImpl()->set_sizes_contiguous({alias.numel()});
      }
      return alias;
    });
  }

  call_cpu_kernel(op, stack);
  if (device) {
    launch_kernel(*device, schema.name().c_str(), spans);
  }

  // The last result is the work, and any before it are tensors.
  for (size_t index = first; index + 1 < stack->size(); index++) {
    (*stack)[index] = originals_of((*stack)[index], *aliases);
  }
  auto work = c10::make_intrusive<DeviceWork>(stack->back().toCustomClass<c10d::Work>(), aliases);
  stack->back() = c10::intrusive_ptr<c10d::Work>(work);
}

// DistributedDataParallel insists on a timer for its device.
struct NoTimer final : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

}  // namespace simulated_gpu
