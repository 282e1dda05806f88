// Streams and events, behind the interface that torch.Stream, torch.Event, torch.accelerator and autograd all use.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "allocators.h"

namespace simulated_gpu {

// As in torch, each priority has a fixed pool of streams, which are handed out in turn: the 33rd is the first again.
constexpr int STREAMS_IN_POOL = 32;
constexpr int PRIORITIES = 4;

class DeviceGuardImpl final : public c10::impl::DeviceGuardImplInterface {
 public:
  // ---- Devices

  c10::DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return {kCUDA, current_device}; }
  void setDevice(Device device) const override { current_device = resolve(device.index()); }
  void synchronizeDevice(DeviceIndex index) const override { synchronize_device(resolve(index)); }

  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) {
      current_device = device.index();
    }
  }

  Device exchangeDevice(Device device) const override {
    return {kCUDA, std::exchange(current_device, resolve(device.index()))};
  }

  // ---- Streams

  c10::Stream getStream(Device device) const override { return to_torch(current_stream(resolve(device.index()))); }
  c10::Stream getDefaultStream(Device device) const override { return to_torch({resolve(device.index()), 0}); }

  c10::Stream getStreamFromGlobalPool(Device device, bool is_high_priority) const override {
    return getNewStream(device, is_high_priority ? 1 - PRIORITIES : 0);
  }

  c10::Stream getNewStream(Device device, int priority) const override {
    DeviceIndex index = resolve(device.index());
    int pool = std::clamp(-priority, 0, PRIORITIES - 1);
    std::lock_guard lock(state_mutex);
    return to_torch({index, 1 + pool * STREAMS_IN_POOL + streams_handed_out_[index][pool]++ % STREAMS_IN_POOL});
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    DeviceIndex index = stream.device_index();
    return to_torch({index, std::exchange(current_stream_ids[index], stream.id())});
  }

  bool queryStream(const c10::Stream& stream) const override {
    StateLock lock;
    return host_queries(timeline.streams[key_of(stream)]);
  }

  void synchronizeStream(const c10::Stream& stream) const override {
    synchronize_stream(key_of(stream), "Stream.synchronize");
  }

  void recordDataPtrOnStream(const c10::DataPtr& pointer, const c10::Stream& stream) const override {
    device_allocator.recordStream(pointer, stream);
  }

  // ---- Events. An event is a copy of its stream's clock, or null before it is first recorded.

  void record(void** event, const c10::Stream& stream, DeviceIndex, c10::EventFlag) const override {
    StateLock lock;
    if (!*event) {
      *event = new Clock;
    }
    clock_of(*event) = timeline.streams[key_of(stream)];
    clock_of(*event).wait_for(timeline.host);
  }

  void block(void* event, const c10::Stream& stream) const override {
    StateLock lock;
    if (event) {
      timeline.streams[key_of(stream)].wait_for(clock_of(event));
    }
  }

  bool queryEvent(void* event) const override {
    StateLock lock;
    return !event || host_queries(clock_of(event));
  }

  void synchronizeEvent(void* event) const override {
    StateLock lock;
    if (event && !timeline.host.is_after(clock_of(event))) {
      host_waits_for(clock_of(event), current_device, "Event.synchronize");
    }
  }

  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    return clock_of(end).time - clock_of(start).time;
  }

  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }

 private:
  static c10::Stream to_torch(StreamKey stream) {
    return c10::Stream(c10::Stream::UNSAFE, Device(kCUDA, stream.device), stream.id);
  }

  static Clock& clock_of(void* event) { return *static_cast<Clock*>(event); }

  mutable int64_t streams_handed_out_[MAX_DEVICES][PRIORITIES] = {};
};

}  // namespace simulated_gpu
