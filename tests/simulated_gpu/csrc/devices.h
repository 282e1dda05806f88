// Which devices exist, and which device and stream are current on this thread.
#pragma once

#include <c10/core/Stream.h>
#include <c10/util/Exception.h>

#include <compare>
#include <string>
#include <utility>

namespace simulated_gpu {

using c10::Device;
using c10::DeviceIndex;
using c10::kCPU;
using c10::kCUDA;

constexpr int MAX_DEVICES = 16;

inline DeviceIndex device_count = 0;
inline bool in_bad_fork = false;  // This process was forked from one that had started CUDA.

inline thread_local DeviceIndex current_device = 0;
inline thread_local c10::StreamId current_stream_ids[MAX_DEVICES] = {};

struct StreamKey {
  DeviceIndex device;
  c10::StreamId id;  // 0 is the default stream.

  auto operator<=>(const StreamKey&) const = default;
  std::string name() const { return c10::str("stream ", id, " of cuda:", int(device)); }
};

inline StreamKey key_of(const c10::Stream& stream) { return {stream.device_index(), stream.id()}; }

inline StreamKey current_stream(DeviceIndex device) { return {device, current_stream_ids[device]}; }

// A negative index means the current device.
inline DeviceIndex resolve(DeviceIndex index) {
  TORCH_CHECK(index < device_count, "CUDA error: invalid device ordinal");
  return index < 0 ? current_device : index;
}

inline void check_not_in_bad_fork() {
  TORCH_CHECK(!in_bad_fork,
              "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, you must use the "
              "'spawn' start method");
}

// Makes a device current until the end of the scope.
class OnDevice {
 public:
  explicit OnDevice(DeviceIndex index) : previous_(std::exchange(current_device, resolve(index))) {}
  OnDevice(const OnDevice&) = delete;
  ~OnDevice() { current_device = previous_; }

 private:
  DeviceIndex previous_;
};

}  // namespace simulated_gpu
