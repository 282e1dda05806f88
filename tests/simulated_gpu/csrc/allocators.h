// Device memory and pinned memory. Both are ordinary host memory underneath.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <cstdlib>
#include <cstring>
#include <memory>

#include "launches.h"

namespace simulated_gpu {

constexpr size_t DEVICE_CAPACITY = size_t(16) << 30;
constexpr size_t BLOCK_ALIGNMENT = 512;

inline size_t block_size_for(size_t bytes) { return (bytes + BLOCK_ALIGNMENT - 1) / BLOCK_ALIGNMENT * BLOCK_ALIGNMENT; }

inline Block* new_block(size_t size, std::optional<StreamKey> stream) {
  char* data = static_cast<char*>(std::aligned_alloc(BLOCK_ALIGNMENT, size));
  TORCH_CHECK_WITH(OutOfMemoryError, data, "CUDA out of memory.");
  std::memset(data, 0xFF, size);  // NaN in every float type, so that reading it too early shows.
  return new Block{data, size, stream};
}

inline void delete_block(Block* block) {
  std::free(block->data);
  delete block;
}

// Like torch's caching allocator, it hands a freed block out again on the stream that allocated it, without waiting
// for other streams unless they were named to record_stream. Unlike torch's, it never splits or merges blocks.
class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  using Stats = c10::CachingDeviceAllocator::DeviceStats;

  // Never destroyed, like all the state.
  static DeviceAllocator& instance() {
    static auto* allocator = new DeviceAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    check_not_in_bad_fork();
    Device device(kCUDA, current_device);
    if (bytes == 0) {
      return {nullptr, nullptr, &release, device};
    }
    size_t size = block_size_for(bytes);
    StreamKey stream = current_stream(current_device);
    std::lock_guard lock(state_mutex);
    Stats& stats = stats_[stream.device];
    TORCH_CHECK_WITH(OutOfMemoryError, stats.allocated_bytes[TOTAL].current + size <= DEVICE_CAPACITY,
                     "CUDA out of memory.");
    Block* block = take_cached_block(stream, size);
    if (!block) {
      block = new_block(size, stream);
      stats.reserved_bytes[TOTAL].increase(size);
    }
    stats.allocated_bytes[TOTAL].increase(size);
    stats.active_bytes[TOTAL].increase(size);
    stats.allocation[TOTAL].increase(1);
    live_blocks[block->data] = block;
    return {block->data, block->data, &release, device};
  }

  void emptyCache(c10::MempoolId_t) override {
    std::lock_guard lock(state_mutex);
    for (const auto& [key, pool] : pools_) {
      for (Block* block : pool) {
        stats_[block->stream->device].reserved_bytes[TOTAL].decrease(block->size);
        delete_block(block);
      }
    }
    pools_.clear();
  }

  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override {
    std::lock_guard lock(state_mutex);
    if (Block* block = block_at(pointer.get())) {
      block->recorded_streams.insert(key_of(stream));
    }
  }

  Stats getDeviceStats(DeviceIndex device) override {
    std::lock_guard lock(state_mutex);
    return stats_[resolve(device)];
  }

  void resetPeakStats(DeviceIndex device) override {
    std::lock_guard lock(state_mutex);
    Stats& stats = stats_[resolve(device)];
    stats.allocated_bytes[TOTAL].reset_peak();
    stats.active_bytes[TOTAL].reset_peak();
    stats.reserved_bytes[TOTAL].reset_peak();
    stats.allocation[TOTAL].reset_peak();
  }

  // The free bytes and the total.
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex device) override {
    size_t reserved = getDeviceStats(device).reserved_bytes[TOTAL].current;
    return {DEVICE_CAPACITY - std::min(reserved, DEVICE_CAPACITY), DEVICE_CAPACITY};
  }

  void resetAccumulatedStats(DeviceIndex) override {}
  bool initialized() override { return true; }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }

 private:
  static constexpr size_t TOTAL = 0;  // torch also counts small and large blocks apart. We keep only their sum.

  static void release(void* data) {
    if (data) {
      std::lock_guard lock(state_mutex);
      instance().cache_block(live_blocks.extract(static_cast<char*>(data)).mapped());
    }
  }

  // The most recently freed block comes first, which brings out a missing record_stream soonest.
  Block* take_cached_block(StreamKey stream, size_t size) {
    auto& pool = pools_[{stream, size}];
    auto found =
        std::find_if(pool.rbegin(), pool.rend(), [](Block* block) { return block->reusable_at <= timeline.host.time; });
    if (found == pool.rend()) {
      return nullptr;
    }
    Block* block = *found;
    pool.erase(std::next(found).base());
    return block;
  }

  void cache_block(Block* block) {
    // The block is held back until the recorded streams' work is done, so that work cannot race with the next owner.
    block->recorded_streams.erase(*block->stream);
    for (StreamKey stream : block->recorded_streams) {
      const Clock& clock = timeline.streams[stream];
      block->reusable_at = std::max(block->reusable_at, clock.time);
      block->accesses.forget_those_before(clock);
    }
    block->recorded_streams.clear();
    block->accesses.mark_freed();
    pools_[{*block->stream, block->size}].push_back(block);

    Stats& stats = stats_[block->stream->device];
    stats.allocated_bytes[TOTAL].decrease(block->size);
    stats.active_bytes[TOTAL].decrease(block->size);
    stats.allocation[TOTAL].decrease(1);
  }

  std::map<std::pair<StreamKey, size_t>, std::vector<Block*>> pools_;  // The freed blocks of each stream and size.
  Stats stats_[MAX_DEVICES];
};
inline auto& device_allocator = DeviceAllocator::instance();

class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    TORCH_CHECK(!in_bad_fork, "CUDA error: initialization error: memory cannot be pinned in a forked subprocess");
    if (bytes == 0) {
      return {nullptr, nullptr, &release, Device(kCPU)};
    }
    Block* block = new_block(block_size_for(bytes), std::nullopt);
    std::lock_guard lock(state_mutex);
    live_blocks[block->data] = block;
    return {block->data, block->data, &release, Device(kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }

 private:
  // torch keeps freed pinned memory until its copies have finished, so freeing it is never a race.
  static void release(void* data) {
    if (!data) {
      return;
    }
    std::lock_guard lock(state_mutex);
    Block* block = live_blocks.extract(static_cast<char*>(data)).mapped();
    Span whole{block->data, block->data + block->size, false};
    finish_copies_if([&](const PendingCopy& copy) { return whole.overlaps(copy.pinned); });
    delete_block(block);
  }
};
inline auto& pinned_allocator = *new PinnedAllocator;

inline bool is_pinned(const void* address) {
  std::lock_guard lock(state_mutex);
  Block* block = block_at(address);
  return block && !block->stream;
}

// A new storage on the current device.
inline c10::Storage device_storage(size_t bytes) {
  return c10::Storage(c10::Storage::use_byte_size_t(), bytes, &device_allocator, /*resizable=*/true);
}

inline void resize_storage(c10::StorageImpl* storage, size_t bytes) {
  OnDevice on_device(storage->device().index());
  c10::DataPtr fresh = device_allocator.allocate(bytes);
  if (size_t kept = std::min(bytes, storage->nbytes())) {
    auto* from = static_cast<char*>(storage->data_ptr().get());
    auto* to = static_cast<char*>(fresh.get());
    std::memcpy(to, from, kept);
    launch_kernel(current_device, "resize_", {{from, from + kept, false}, {to, to + kept, true}});
  }
  storage->set_data_ptr_noswap(std::move(fresh));
  storage->set_nbytes(bytes);
}

}  // namespace simulated_gpu
