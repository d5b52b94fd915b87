// Preloaded into a process, watches it use the real verbs. At exit it prints its counts on standard error.
//
// With VERBS_SPY_ARM_DELAY_MS set, arming a completion queue takes that long, so that completions land just before.
// With VERBS_SPY_NO_INLINE set, the device grants as little inline data as it can, whatever is asked for.
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <poll.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>

namespace {

struct Counts {
  std::atomic<long> sends, inline_sends, signalled_sends, send_calls, receives;
  /// The poll after arming found a completion; a thread slept after arming and before that poll.
  std::atomic<long> late_completions, blind_sleeps;
  /// Of the last path that a queue pair was given.
  std::atomic<long> service_level;

  ~Counts() {
    std::fprintf(stderr,
                 "spy: {\"sends\": %ld, \"inline_sends\": %ld, \"signalled_sends\": %ld, \"send_calls\": %ld, "
                 "\"receives\": %ld, \"late_completions\": %ld, \"blind_sleeps\": %ld, \"service_level\": %ld}\n",
                 sends.load(), inline_sends.load(), signalled_sends.load(), send_calls.load(), receives.load(),
                 late_completions.load(), blind_sleeps.load(), service_level.load());
  }
} counts;

ibv_context_ops real;
thread_local bool just_armed = false;
thread_local int armed_channel = -1;

int post_send(ibv_qp* pair, ibv_send_wr* first, ibv_send_wr** refused) {
  ++counts.send_calls;
  for (const ibv_send_wr* each = first; each != nullptr; each = each->next) {
    ++counts.sends;
    counts.inline_sends += (each->send_flags & IBV_SEND_INLINE) != 0;
    counts.signalled_sends += (each->send_flags & IBV_SEND_SIGNALED) != 0;
  }
  return real.post_send(pair, first, refused);
}

int post_recv(ibv_qp* pair, ibv_recv_wr* first, ibv_recv_wr** refused) {
  for (const ibv_recv_wr* each = first; each != nullptr; each = each->next) ++counts.receives;
  return real.post_recv(pair, first, refused);
}

int req_notify_cq(ibv_cq* queue, int solicited_only) {
  static const char* const delay_ms = std::getenv("VERBS_SPY_ARM_DELAY_MS");  // NOLINT(concurrency-mt-unsafe)
  if (delay_ms != nullptr) std::this_thread::sleep_for(std::chrono::milliseconds{std::strtol(delay_ms, nullptr, 10)});
  just_armed = true;
  armed_channel = queue->channel->fd;
  return real.req_notify_cq(queue, solicited_only);
}

int poll_cq(ibv_cq* queue, int capacity, ibv_wc* done) {
  const int count = real.poll_cq(queue, capacity, done);
  if (just_armed && count > 0) ++counts.late_completions;
  just_armed = false;
  return count;
}

}  // namespace

// The calls of the data path go through a table in the device's context, not through symbols.
extern "C" ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  if (context->ops.post_send != post_send) {
    real = context->ops;
    context->ops.post_send = post_send;
    context->ops.post_recv = post_recv;
    context->ops.req_notify_cq = req_notify_cq;
    context->ops.poll_cq = poll_cq;
  }
  return reinterpret_cast<decltype(&ibv_create_comp_channel)>(::dlsym(RTLD_NEXT, __func__))(context);
}

extern "C" ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* qp_init_attr) {
  if (::secure_getenv("VERBS_SPY_NO_INLINE") != nullptr) qp_init_attr->cap.max_inline_data = 0;
  return reinterpret_cast<decltype(&ibv_create_qp)>(::dlsym(RTLD_NEXT, __func__))(pd, qp_init_attr);
}

extern "C" int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int attr_mask) {
  if ((attr_mask & IBV_QP_AV) != 0) counts.service_level = attr->ah_attr.sl;
  return reinterpret_cast<decltype(&ibv_modify_qp)>(::dlsym(RTLD_NEXT, __func__))(qp, attr, attr_mask);
}

extern "C" int ppoll(pollfd* fds, nfds_t nfds, const timespec* timeout, const sigset_t* ss) {
  static const auto next = reinterpret_cast<decltype(&ppoll)>(::dlsym(RTLD_NEXT, __func__));
  // A connection whose peer hung up meanwhile is not polled again, and not slept on either.
  for (nfds_t i = 0; i < nfds; ++i) counts.blind_sleeps += just_armed && fds[i].fd == armed_channel;
  return next(fds, nfds, timeout, ss);
}
