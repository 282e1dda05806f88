// What the host does with a stream: it launches work there, and waits for it.
#pragma once

#include <string>
#include <vector>

#include "blocks.h"
#include "pending_copies.h"

namespace simulated_gpu {

// The values of torch.cuda.set_sync_debug_mode.
enum class SyncDebugMode { IGNORE, WARN, RAISE };
inline SyncDebugMode sync_debug_mode = SyncDebugMode::IGNORE;

// ---- These need the state locked.

// Queues work and checks it for races. The name `op` is kept, so it must never be freed.
inline Launch launch_on(StreamKey stream, const char* op, const std::vector<Span>& spans, double duration) {
  Launch launch = timeline.enqueue(stream, duration);
  for (const Span& span : spans) {
    if (Block* block = span.size() > 0 ? block_at(span.begin) : nullptr) {
      block->accesses.add({launch, span, op});
    }
  }
  return launch;
}

inline void advance_host_to(const Clock& clock) {
  timeline.host.wait_for(clock);
  finish_copies_if([](const PendingCopy& copy) { return timeline.host.is_after(copy.launch); });
}

// The report tells whether the wait has left the current stream of `device` empty.
inline void host_waits_for(const Clock& clock, DeviceIndex device, const std::string& cause) {
  advance_host_to(clock);
  report_wait(cause, timeline.host.is_after(timeline.last_launch(current_stream(device))));
}

// A query that succeeds orders the work just as a wait does.
inline bool host_queries(const Clock& clock) {
  timeline.host.time += QUERY_MS;
  if (clock.time > timeline.host.time) {
    return false;
  }
  advance_host_to(clock);
  return true;
}

// ---- These lock the state themselves.

inline void launch_kernel(DeviceIndex device, const char* op, const std::vector<Span>& spans) {
  double bytes = 0;
  for (const Span& span : spans) {
    bytes += span.size();
  }
  StateLock lock;
  launch_on(current_stream(device), op, spans, KERNEL_MS + bytes / DEVICE_BYTES_PER_MS);
}

inline void synchronize_stream(StreamKey stream, const std::string& cause) {
  TORCH_CHECK(sync_debug_mode != SyncDebugMode::RAISE, "called a synchronizing CUDA operation");
  if (sync_debug_mode == SyncDebugMode::WARN) {
    TORCH_WARN("called a synchronizing CUDA operation");
  }
  StateLock lock;
  host_waits_for(timeline.streams[stream], stream.device, cause);
}

inline void synchronize_device(DeviceIndex device) {
  StateLock lock;
  host_waits_for(timeline.end_of_device(device), device, "synchronize");
}

}  // namespace simulated_gpu
