// Race detection between streams. Everything here needs the state locked.
#pragma once

#include <string>
#include <vector>

#include "reports.h"
#include "timeline.h"

namespace simulated_gpu {

// The bytes that a launch reads or writes.
struct Span {
  char* begin;
  char* end;
  bool writes;

  size_t size() const { return end - begin; }
  bool overlaps(const Span& other) const { return begin < other.end && other.begin < end; }
  bool covers(const Span& other) const { return begin <= other.begin && other.end <= end; }
};

struct Access {
  Launch launch;
  Span span;
  const char* op;
  bool by_earlier_owner = false;  // The memory has been freed since.

  std::string describe() const {
    return c10::str(op, span.writes ? " writes on " : " reads on ", launch.stream.name());
  }
};

// The accesses to one allocation that a later access could still race with.
class AccessLog {
 public:
  // Logs an access, and reports each earlier one that races with it.
  void add(const Access& access) {
    const Clock& stream_clock = timeline.streams[access.launch.stream];
    std::erase_if(accesses_, [&](const Access& earlier) {
      if (timeline.host.is_after(earlier.launch)) {
        return true;  // So is everything that is launched from now on.
      }
      if (!earlier.span.overlaps(access.span)) {
        return false;
      }
      if (stream_clock.is_after(earlier.launch)) {
        return supersedes(access, earlier);
      }
      bool is_race = earlier.span.writes || access.span.writes;
      if (is_race) {
        report(access, earlier);
      }
      return is_race;  // One report is enough.
    });
    if (accesses_.size() >= MAX_ACCESSES) {
      accesses_.erase(accesses_.begin());
    }
    accesses_.push_back(access);
  }

  void forget_those_before(const Clock& clock) {
    std::erase_if(accesses_, [&](const Access& access) { return clock.is_after(access.launch); });
  }

  void mark_freed() {
    for (Access& access : accesses_) {
      access.by_earlier_owner = true;
    }
  }

 private:
  static constexpr size_t MAX_ACCESSES = 256;

  // Whether all that would race with `earlier` also races with `later`, which is ordered after it.
  static bool supersedes(const Access& later, const Access& earlier) {
    bool is_repeated_read = !earlier.span.writes && earlier.launch.stream == later.launch.stream;
    return later.span.covers(earlier.span) && (later.span.writes || is_repeated_read);
  }

  static void report(const Access& later, const Access& earlier) {
    std::string clash = later.describe() + " what " + earlier.describe();
    if (earlier.by_earlier_owner) {
      report_race("reuse", "memory was freed and reused without record_stream: " + clash);
    } else {
      report_race("order", clash + ", with no wait between them");
    }
  }

  std::vector<Access> accesses_;
};

}  // namespace simulated_gpu
