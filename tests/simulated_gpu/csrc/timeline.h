// Virtual time, in milliseconds, and the order of work. Everything here needs the state locked.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>

#include "devices.h"

namespace simulated_gpu {

constexpr double LAUNCH_MS = 0.005;  // What the host spends to queue a kernel.
constexpr double KERNEL_MS = 0.010;  // What a kernel takes, apart from moving its bytes.
constexpr double QUERY_MS = 0.005;   // Without a cost, a loop that polls an event would never end.
constexpr double DEVICE_BYTES_PER_MS = 1e9;
constexpr double BUS_BYTES_PER_MS = 1e7;
constexpr size_t QUEUE_DEPTH = 1024;  // With this many launches queued on a stream, the next one holds the host up.

// One kernel or copy. Each stream numbers its launches from 1.
struct Launch {
  StreamKey stream;
  uint64_t number;
};

// A vector clock: the time at which a point is reached, and the launches that are sure to have finished by then.
// Races are judged by the launches alone, so they do not depend on how long anything takes.
struct Clock {
  double time = 0;
  std::map<StreamKey, uint64_t> finished;  // The last finished launch of each stream.

  void wait_for(const Clock& other) {
    time = std::max(time, other.time);
    for (auto [stream, number] : other.finished) {
      finished[stream] = std::max(finished[stream], number);
    }
  }

  bool is_after(const Launch& launch) const {
    auto found = finished.find(launch.stream);
    return launch.number <= (found == finished.end() ? 0 : found->second);
  }

  bool is_after(const Clock& other) const {
    return std::ranges::all_of(other.finished, [&](auto& last) { return is_after(Launch{last.first, last.second}); });
  }
};

struct Timeline {
  Clock host;                                         // All host threads share it.
  std::map<StreamKey, Clock> streams;                 // Each stands at the end of its stream's queued work.
  std::map<StreamKey, std::deque<double>> end_times;  // Of each stream's last QUEUE_DEPTH launches.

  Launch enqueue(StreamKey stream, double duration) {
    host.time += LAUNCH_MS;
    auto& queue = end_times[stream];
    if (queue.size() == QUEUE_DEPTH) {
      host.time = std::max(host.time, queue.front());
      queue.pop_front();
    }
    Clock& clock = streams[stream];
    clock.wait_for(host);
    clock.time += duration;
    queue.push_back(clock.time);
    return {stream, ++clock.finished[stream]};
  }

  Launch last_launch(StreamKey stream) { return {stream, streams[stream].finished[stream]}; }

  Clock end_of_device(DeviceIndex device) const {
    Clock end;
    for (const auto& [stream, clock] : streams) {
      if (stream.device == device) {
        end.wait_for(clock);
      }
    }
    return end;
  }

  double end_of_all_work() const {
    double end = host.time;
    for (const auto& [stream, clock] : streams) {
      end = std::max(end, clock.time);
    }
    return end;
  }
};
inline auto& timeline = *new Timeline;

}  // namespace simulated_gpu
