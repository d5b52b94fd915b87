#include "worker/worker.hpp"

#include <sched.h>

#include "base/memory.hpp"
#include "base/setting_error.hpp"
#include "base/thread.hpp"

namespace dspark::worker {
namespace {

void pin(std::jthread& thread, unsigned cpu) {
  cpu_set_t only;
  CPU_ZERO(&only);
  CPU_SET(cpu, &only);
  ::pthread_setaffinity_np(thread.native_handle(), sizeof only, &only);
}

}  // namespace

void check_spec(const Spec& spec, std::size_t max_engines) {
  spec.geometry.validate();
  if (max_engines > spec.geometry.max_slots) {
    throw SettingError({"max_engines", "max_slots"}, fmt::format("{} engines cannot share {} slots; raise max_slots",
                                                                 max_engines, spec.geometry.max_slots));
  }
  if (spec.max_model_len == 0)
    throw SettingError({"max_model_len"}, "max_model_len is 0; give the highest position that engines use");
  if (!spec.offers_greedy && !spec.offers_sampling)
    throw ConfigError("the drafter offers neither greedy nor sampled mode");
  if (spec.offers_sampling && spec.geometry.vocab_size < kSupportSize) {
    throw ConfigError("a vocabulary under 32 cannot be sampled; the drafter must not offer sampling");
  }
}

void check_options(const std::string& name, std::optional<unsigned> cpu) {
  if (name.size() > protocol::HelloReply{}.name.size()) {
    throw SettingError({"name"}, fmt::format("the name has {} bytes; shorten it to 40", name.size()));
  }
  cpu_set_t allowed;
  ::sched_getaffinity(0, sizeof allowed, &allowed);
  if (cpu && !CPU_ISSET(*cpu, &allowed)) {
    throw SettingError({"cpu"}, fmt::format("cpu {} is not one of this process's CPUs; see `taskset -cp $$`", *cpu));
  }
}

Worker::Worker(Drafter& drafter, Transport& transport, Figures& figures, DrafterHealth& health, const std::string& name,
               std::optional<unsigned> cpu, Faults faults)
    : transport_(&transport), health_(&health) {
  const Spec spec = drafter.spec();
  check_spec(spec, figures.engines.size());
  check_options(name, cpu);
  const Sizes sizes(spec, figures.engines.size());
  const std::size_t transport_bytes = transport.arena_bytes(sizes.limits);
  arena_ = make_arena(transport_bytes + sizes.rows_bytes());
  drafter.prepare(arena_);
  dispatcher_ = std::make_unique<Dispatcher>(drafter, transport, figures, health, name, std::move(faults),
                                             arena_.bytes.subspan(transport_bytes, sizes.rows_bytes()), Clock::now,
                                             &health.stalls());
  transport.open(sizes.limits, arena_);
  log::info("up to {} requests at once, with windows of {} positions", spec.geometry.max_slots, spec.geometry.window);
  thread_ = start_thread("dspark-data", [this](const std::stop_token& stop) { run(stop); });
  if (cpu) pin(thread_, *cpu);
  started_.wait(false);
}

Worker::~Worker() {
  thread_.request_stop();
  dispatcher_->injector().cut_delays_short();
  contain(log_, "the transport", [this] { transport_->wake(); });
}

void Worker::refresh_drafter_stats() {
  dispatcher_->stats().want_drafter_json();
  contain(log_, "the transport", [this] { transport_->wake(); });
}

std::string Worker::stats() {
  std::string text = dispatcher_->stats().render();
  refresh_drafter_stats();
  return text;
}

void Worker::run(const std::stop_token& stop) {
  dispatcher_->publish();
  started_ = true;
  started_.notify_one();
  // Every other call into a user's code has a guard of its own.
  if (!contain(log_, "the transport", [&] { serve(stop); })) health_->transport_failed();
  contain(log_, "the transport", [this] { transport_->shut_down(); });
}

void Worker::serve(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    if (!dispatcher_->has_work()) {
      if (const auto request = transport_->receive()) dispatcher_->handle(*request);
    }
    if (dispatcher_->has_work()) dispatcher_->take_turn();
    dispatcher_->publish();
  }
}

}  // namespace dspark::worker
