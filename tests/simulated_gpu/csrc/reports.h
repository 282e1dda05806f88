// The lock on the simulator's state, and the way by which races, waits and copies reach probes.py.
#pragma once

#include <cstddef>
#include <functional>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace simulated_gpu {

// Python callbacks. They are null once the interpreter has begun to exit.
struct Listeners {
  void (*race)(const char* kind, const char* text) = nullptr;
  void (*wait)(const char* cause, bool drains) = nullptr;
  void (*copy)(const char* direction, const char* how, size_t bytes) = nullptr;
};
inline Listeners listeners;

// Globals are made with `new` and never destroyed, because tensors are freed until the very end of the process.
inline auto& state_mutex = *new std::mutex;
inline auto& undelivered_reports = *new std::vector<std::function<void()>>;

// Locks the state, and delivers the reports after unlocking it.
//
// Never call into Python with the state locked. That takes the GIL, and a thread that holds the GIL may be waiting
// for the state. Allocators, which torch calls while it holds locks of its own, lock `state_mutex` directly and leave
// their reports to the next StateLock.
class StateLock {
 public:
  StateLock() { state_mutex.lock(); }
  StateLock(const StateLock&) = delete;
  ~StateLock() {
    auto reports = std::exchange(undelivered_reports, {});
    state_mutex.unlock();
    for (const auto& deliver : reports) {
      deliver();
    }
  }
};

// The three functions below need the state locked.

inline void report_race(const char* kind, const std::string& text) {
  undelivered_reports.push_back([=] {
    if (listeners.race) {
      listeners.race(kind, text.c_str());
    }
  });
}

inline void report_wait(const std::string& cause, bool drains) {
  undelivered_reports.push_back([=] {
    if (listeners.wait) {
      listeners.wait(cause.c_str(), drains);
    }
  });
}

inline void report_copy(const char* direction, const char* how, size_t bytes) {
  undelivered_reports.push_back([=] {
    if (listeners.copy) {
      listeners.copy(direction, how, bytes);
    }
  });
}

}  // namespace simulated_gpu
