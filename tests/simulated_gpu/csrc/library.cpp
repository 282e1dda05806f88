// CUDA devices for the CPU build of torch. This file is the C interface, whose signatures library.py repeats.
//
// Every kernel runs at once, on host memory, through the CPU kernel of the same operator (cpu_kernels.h). Beside that,
// each stream keeps a virtual clock and a record of the work that it comes after (timeline.h). Races (races.h) and the
// host's waits (launches.h) are read from those.
//
// The headers make up one translation unit, because parsing torch's own headers is most of the time of a build.
// Format them with clang-format.

#include "registration.h"

using namespace simulated_gpu;

// An exception that leaves one of these functions aborts the process.
extern "C" {

// ---- Setting up

int sim_max_devices() { return MAX_DEVICES; }

size_t sim_device_capacity() { return DEVICE_CAPACITY; }

void sim_install(int count) { install(static_cast<DeviceIndex>(count)); }

void sim_add_strict_operator(const char* name) { strict_operators.insert(name); }

void sim_listen(decltype(Listeners::race) race, decltype(Listeners::wait) wait, decltype(Listeners::copy) copy) {
  listeners = {race, wait, copy};
}

// ---- For torch.cuda and torch.UntypedStorage

void sim_mark_bad_fork() { in_bad_fork = true; }

void sim_hand_out_default_generators(bool enabled) { hand_out_default_generators = enabled; }

void sim_set_sync_debug_mode(int mode) { sync_debug_mode = static_cast<SyncDebugMode>(mode); }

int sim_get_sync_debug_mode() { return static_cast<int>(sync_debug_mode); }

// Returns null, or the message of the error.
const char* sim_resize_storage(c10::StorageImpl* storage, size_t bytes) {
  static thread_local std::string message;
  try {
    resize_storage(storage, bytes);
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
    return message.c_str();
  }
}

// ---- For the probes

void sim_device_work(double milliseconds) {
  StateLock lock;
  launch_on(current_stream(current_device), "work", {}, milliseconds);
}

void sim_host_work(double milliseconds) {
  StateLock lock;
  timeline.host.time += milliseconds;
}

double sim_now() {
  StateLock lock;
  return timeline.end_of_all_work();
}

void sim_check_pending_copies() {
  StateLock lock;
  for (PendingCopy& copy : pending_copies) {
    copy.check_source_is_unchanged();
  }
}

}  // extern "C"
