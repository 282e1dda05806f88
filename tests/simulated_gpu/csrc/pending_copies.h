// Asynchronous copies between a device and pinned memory that the host has not yet seen finish.
// Everything here needs the state locked.
#pragma once

#include <algorithm>
#include <functional>
#include <list>
#include <string_view>
#include <vector>

#include "races.h"

namespace simulated_gpu {

inline size_t hash_bytes(const void* data, size_t size) {
  return std::hash<std::string_view>()({static_cast<const char*>(data), size});
}

struct PendingCopy {
  Span pinned;
  Launch launch{};
  size_t source_hash = 0;        // To the device: what the pinned memory held at the launch.
  std::vector<char> arriving{};  // To the host: what the pinned memory will hold.

  bool goes_to_host() const { return pinned.writes; }

  // The host's writes pass through no code of ours, so they are found by comparing contents.
  void check_source_is_unchanged() {
    if (goes_to_host()) {
      return;
    }
    size_t hash = hash_bytes(pinned.begin, pinned.size());
    if (hash != source_hash) {
      report_race("pinned",
                  "the host wrote to pinned memory while a copy from it was pending on " + launch.stream.name());
      source_hash = hash;
    }
  }
};
inline auto& pending_copies = *new std::list<PendingCopy>;

inline void finish_copies_if(const std::function<bool(const PendingCopy&)>& is_chosen) {
  pending_copies.remove_if([&](PendingCopy& copy) {
    if (!is_chosen(copy)) {
      return false;
    }
    copy.check_source_is_unchanged();
    std::ranges::copy(copy.arriving, copy.pinned.begin);
    return true;
  });
}

}  // namespace simulated_gpu
