// How threads share the work of an op.
//
// Every thread runs through every op, and an op is a few phases of independent tasks. Threads claim tasks from one
// counter. A phase ends when its tasks are done, with no barrier across threads, so a descheduled thread delays the
// others only while it holds a task. A late thread may therefore pass through an op long after that op has ended, so
// outside its tasks an op must read nothing but its Call.
#pragma once

#include <atomic>
#include <thread>

#include "call.h"

namespace fastdecode {

struct Progress {
  alignas(128) std::atomic<Index> claimed{0};
  alignas(128) std::atomic<Index> finished{0};
};

class Team {
 public:
  // Without `progress` no task runs: such a pass only measures the scratch memory that an op takes.
  Team(Index threads, Progress* progress, char* shared, char* local)
      : threads_(threads), progress_(progress), shared_(shared), local_(local) {}

  Index threads() const { return threads_; }
  Index shared_bytes() const { return shared_used_; }
  Index local_bytes() const { return local_used_; }
  void begin_op() { shared_used_ = local_used_ = 0; }

  // Scratch memory for the rest of this op: the same for all threads, or this thread's own.
  template <class T>
  T* shared(Index count) {
    return take<T>(shared_, shared_used_, count);
  }
  template <class T>
  T* local(Index count) {
    return take<T>(local_, local_used_, count);
  }

  // Runs task(0) to task(count - 1) across the threads, and returns when all have finished.
  template <class Task>
  void run(Index count, Task&& task) {
    if (!progress_) return;
    const Index first = end_;
    end_ += count;
    Index done = 0, next = progress_->claimed.load(std::memory_order_relaxed);
    while (next < end_) {
      if (!progress_->claimed.compare_exchange_weak(next, next + 1, std::memory_order_relaxed)) continue;
      task(next - first);
      ++done;
      next = progress_->claimed.load(std::memory_order_relaxed);
    }
    if (done) progress_->finished.fetch_add(done, std::memory_order_release);
    for (Index spins = 0; progress_->finished.load(std::memory_order_acquire) < end_; ++spins) wait(spins);
  }

  // Runs body(0) to body(count - 1), `grain` of them to a task.
  template <class Body>
  void each(Index count, Index grain, Body&& body) {
    run(ceil_div(count, grain), [&](Index task) {
      for (Index i = task * grain; i < least(count, (task + 1) * grain); ++i) body(i);
    });
  }

  // Runs body(first, end) on ranges that make up 0 to `count`. They start large, so that few are started, and get
  // smaller, so that the threads finish together. Each is a multiple of `grain`, and so must `largest` be.
  template <class Body>
  void taper(Index count, Index grain, Index smallest, Index largest, Body&& body) {
    const auto size = [&](Index first) {
      const Index each = ceil_div(count - first, threads_);
      return least(largest, round_up(each <= smallest ? each : each * 2 / 3, grain));
    };
    Index rounds = 0;
    for (Index first = 0; first < count; first += threads_ * size(first)) ++rounds;
    Index round = 0, first = 0;  // a thread gets its tasks in order
    run(rounds * threads_, [&](Index task) {
      for (; round < task / threads_; ++round) first += threads_ * size(first);
      const Index start = first + task % threads_ * size(first);
      if (start < count) body(start, least(count, start + size(first)));
    });
  }

 private:
  template <class T>
  static T* take(char* base, Index& used, Index count) {
    T* start = base ? reinterpret_cast<T*>(base + used) : nullptr;
    used += round_up(count * Index(sizeof(T)), 128);
    return start;
  }

  static void wait(Index spins) {
    if (spins > 4096) return std::this_thread::yield();  // whoever holds the task may need this core
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  Index threads_;
  Progress* progress_;
  char *shared_, *local_;
  Index shared_used_ = 0, local_used_ = 0, end_ = 0;
};

}  // namespace fastdecode
