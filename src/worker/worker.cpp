#include "worker/worker.hpp"

#include <sched.h>

#include "base/memory.hpp"
#include "base/thread.hpp"
#include "dspark/error.hpp"

namespace dspark::worker {
namespace {

constexpr protocol::Header kMalformedReply{.status = FrameStatus::malformed};

void validate(const Spec& spec) {
  spec.geometry.validate();
  if (spec.max_model_len == 0) throw ConfigError("--max-model-len is 0; give the highest position that engines use");
  if (!spec.offers_greedy && !spec.offers_sampling)
    throw ConfigError("the drafter offers neither greedy nor sampled mode");
  if (spec.offers_sampling && spec.geometry.vocab_size < kSupportSize) {
    throw ConfigError("a vocabulary under 32 cannot be sampled; the drafter must not offer sampling");
  }
}

void pin(std::jthread& thread, unsigned cpu) {
  cpu_set_t only;
  CPU_ZERO(&only);
  CPU_SET(cpu, &only);
  ::pthread_setaffinity_np(thread.native_handle(), sizeof only, &only);
}

}  // namespace

void check_options(const std::string& name, std::optional<unsigned> cpu) {
  if (name.size() > protocol::HelloReply{}.name.size()) {
    throw ConfigError(fmt::format("--name has {} bytes; shorten it to 40", name.size()));
  }
  cpu_set_t allowed;
  ::sched_getaffinity(0, sizeof allowed, &allowed);
  if (cpu && !CPU_ISSET(*cpu, &allowed)) {
    throw ConfigError(fmt::format("--cpu {} is not one of this process's CPUs; see `taskset -cp $$`", *cpu));
  }
}

transport::Service dspark_service(Figures& figures) {
  return {.name = protocol::kServiceName,
          .header_bytes = sizeof(protocol::Header),
          .admits = [](Bytes header, std::size_t bytes) { return protocol::parse_header(header, bytes).has_value(); },
          .rejection = bytes_of(kMalformedReply),
          .rejection_count = &figures.malformed_greetings};
}

MessageLimits message_limits(const Geometry& geometry) {
  return {protocol::request_limit_bytes(geometry), protocol::reply_limit_bytes(geometry)};
}

Worker::Worker(Drafter& drafter, Transport& transport, Figures& figures, const std::string& name,
               std::optional<unsigned> cpu, Faults faults)
    : transport_(&transport) {
  const Spec spec = drafter.spec();
  validate(spec);
  check_options(name, cpu);
  const MessageLimits limits = message_limits(spec.geometry);
  arena_ = make_arena(transport.arena_bytes(limits));
  drafter.prepare(arena_);
  dispatcher_ = std::make_unique<Dispatcher>(drafter, transport, figures, name, std::move(faults));
  transport.open(limits, arena_);
  thread_ = start_thread("dspark-data", [this](const std::stop_token& stop) { run(stop); });
  if (cpu) pin(thread_, *cpu);
}

Worker::~Worker() {
  thread_.request_stop();
  dispatcher_->injector().cut_delays_short();
  transport_->wake();
}

void Worker::run(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    dispatcher_->tidy();
    if (const auto request = transport_->receive()) dispatcher_->handle(*request);
  }
  transport_->shut_down();
}

}  // namespace dspark::worker
