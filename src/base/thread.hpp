#pragma once

#include <pthread.h>

#include <csignal>
#include <thread>
#include <utility>

namespace dspark {

/// Blocks signals on this thread while it lives. Threads started meanwhile inherit that, so signals stay with the
/// program's own threads and a broken pipe is an error code.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, fault);
    pthread_sigmask(SIG_BLOCK, &all, &before_);
  }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

/// `name` shows in top and perf, and has 15 characters at most.
template <typename Body>
std::jthread start_thread(const char* name, Body body) {
  const SignalsBlocked for_the_new_thread;
  std::jthread thread(std::move(body));
  pthread_setname_np(thread.native_handle(), name);
  return thread;
}

}  // namespace dspark
