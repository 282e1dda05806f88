// Tensor.copy_, which is also what `to`, `cuda` and `cpu` come down to.
#pragma once

#include "host_aliases.h"

namespace simulated_gpu {

// CUDA takes a pageable copy of up to this size to the device without making the host wait.
constexpr size_t SMALL_COPY_BYTES = 64 << 10;

inline void copy_values(const Tensor& target, const Tensor& source) {
  BelowAutograd below_autograd;
  HostAliases aliases;
  aliases.to_host(target).copy_(aliases.to_host(source));
}

// It runs on the source's current stream. The target's current stream is ordered before it and after it.
inline void copy_between_devices(const Tensor& target, const Tensor& source, const std::vector<Span>& spans) {
  copy_values(target, source);
  StreamKey from = current_stream(source.device().index());
  StreamKey to = current_stream(target.device().index());
  double bytes_per_ms = from == to ? DEVICE_BYTES_PER_MS : BUS_BYTES_PER_MS;
  StateLock lock;
  timeline.streams[from].wait_for(timeline.streams[to]);
  launch_on(from, "copy_", spans, KERNEL_MS + target.nbytes() / bytes_per_ms);
  timeline.streams[to].wait_for(timeline.streams[from]);
}

// Whether the bus can reach the host tensor where it is. Otherwise torch goes through a pageable temporary.
inline bool allows_direct_copy(const Tensor& on_host, const Tensor& on_device) {
  bool has_same_layout = on_host.is_non_overlapping_and_dense() && on_host.strides() == on_device.strides();
  return (on_host.is_contiguous() || has_same_layout) && is_pinned(span_of(on_host, false).begin);
}

// Earlier copies of the same pinned bytes take effect before a new one, unless both only read them. Whether the
// streams really are in that order is for the access log to judge.
inline void finish_conflicting_copies(const Span& host_span) {
  StateLock lock;
  finish_copies_if([&](const PendingCopy& earlier) {
    return earlier.pinned.overlaps(host_span) && (earlier.pinned.writes || host_span.writes);
  });
}

// The device gets its values at once, since no kernel can tell. The host keeps its old bytes until it has waited.
inline PendingCopy start_asynchronous_copy(const Tensor& target, const Tensor& source, const Span& pinned) {
  PendingCopy copy{pinned};
  if (copy.goes_to_host()) {
    std::vector<char> old_bytes(pinned.begin, pinned.end);
    copy_values(target, source);
    copy.arriving.assign(pinned.begin, pinned.end);
    std::ranges::copy(old_bytes, pinned.begin);
  } else {
    copy_values(target, source);
    copy.source_hash = hash_bytes(pinned.begin, pinned.size());
  }
  return copy;
}

inline void copy_over_bus(const Tensor& target, const Tensor& source, const std::vector<Span>& spans,
                          bool non_blocking) {
  const bool to_host = source.is_cuda();
  const Tensor& on_host = to_host ? target : source;
  const Tensor& on_device = to_host ? source : target;
  const Span host_span = span_of(on_host, /*writes=*/to_host);
  const StreamKey stream = current_stream(on_device.device().index());
  const size_t bytes = on_host.nbytes();
  const char* direction = to_host ? "to host" : "to device";

  finish_conflicting_copies(host_span);
  std::optional<PendingCopy> pending;
  if (non_blocking && allows_direct_copy(on_host, on_device)) {
    pending = start_asynchronous_copy(target, source, host_span);
  } else {
    copy_values(target, source);
  }

  {
    StateLock lock;
    Launch launch = launch_on(stream, "copy_", spans, KERNEL_MS + bytes / BUS_BYTES_PER_MS);
    if (pending) {
      report_copy(direction, "asynchronous", bytes);
      pending->launch = launch;
      pending_copies.push_back(std::move(*pending));
    } else if (non_blocking) {
      report_copy(direction, "pageable", bytes);
      // This wait is inside the driver, where torch's sync debug mode does not see it.
      if (to_host || bytes > SMALL_COPY_BYTES) {
        host_waits_for(timeline.streams[stream], stream.device, "copy with pageable memory");
      }
    } else {
      report_copy(direction, "blocking", bytes);
    }
  }
  if (!non_blocking) {
    synchronize_stream(stream, to_host ? "blocking copy to the host" : "blocking copy to the device");
  }
}

inline Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  if (target.is_meta() || target.is_same(source)) {
    return target;
  }
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (target.numel() == 0) {
    return target;
  }
  check_not_in_bad_fork();
  std::vector<Span> spans = {span_of(source, false), span_of(target, true)};
  if (target.is_cuda() && source.is_cuda()) {
    copy_between_devices(target, source, spans);
  } else {
    copy_over_bus(target, source, spans, non_blocking);
  }
  return target;
}

}  // namespace simulated_gpu
