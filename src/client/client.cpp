#include "dspark/client.hpp"

#include "client/background_thread.hpp"
#include "client/driver.hpp"
#include "dspark/error.hpp"

namespace dspark {
namespace {

using std::chrono::microseconds;

constexpr microseconds kLongestTime = std::chrono::hours{24};

void require_time(std::string_view name, microseconds time, microseconds shortest) {
  if (time >= shortest && time <= kLongestTime) return;
  throw ConfigError(fmt::format("{} is {} us; give from {} us to 24 hours", name, time.count(), shortest.count()));
}

void require_deadlines(microseconds deadline, microseconds bulk_deadline) {
  require_time("deadline", deadline, microseconds{1});
  require_time("bulk_deadline", bulk_deadline, {});
}

/// Before anything connects, since a HELLO takes the session from whoever has it.
const ClientOptions& validated(const ClientOptions& options) {
  options.spec.geometry.validate();
  require_deadlines(options.deadline, options.bulk_deadline);
  require_time("connect_timeout", options.connect_timeout, microseconds{1});
  require_time("spin", options.spin, {});
  if (options.spec.max_model_len == 0) throw ConfigError("max_model_len is 0; give the engine's position limit");
  if (options.mode == Mode::sampled && options.want_margins) {
    throw ConfigError("a sampled session has no margins; turn want_margins off");
  }
  return options;
}

}  // namespace

std::string_view to_string(Outcome outcome) {
  static constexpr std::array<std::string_view, 10> kNames = {"drafted",      "stored",   "disconnected", "timeout",
                                                              "breaker_open", "deferred", "worker_error", "bad_reply",
                                                              "released",     "disabled"};
  return kNames.at(static_cast<std::size_t>(outcome));
}

struct Client::Parts {
  explicit Parts(const ClientOptions& options)
      : slots(options.spec, 1), background(options, slots.memory()), driver(options, slots, background) {
    // Best effort: RDMA pins the rings itself, and TCP works without.
    lock_in_memory(slots.memory());
  }

  client::Slots slots;
  client::BackgroundThread background;
  client::Driver driver;
};

Client::Client(const ClientOptions& options) : parts_(std::make_unique<Parts>(validated(options))) {}
Client::~Client() = default;

ClientStatus Client::wait_ready(std::chrono::microseconds timeout) {
  const Time deadline = Clock::now() + std::clamp(timeout, {}, kLongestTime);
  bool connected = parts_->driver.refresh_link();
  while (!connected && !parts_->background.gave_up() && Clock::now() < deadline) {
    parts_->background.wait_for_session(deadline);
    connected = parts_->driver.refresh_link();
  }
  return {connected, parts_->background.gave_up(), parts_->background.detail(), parts_->driver.last_failure()};
}

void Client::set_deadlines(std::chrono::microseconds deadline, std::chrono::microseconds bulk_deadline) {
  require_deadlines(deadline, bulk_deadline);
  parts_->driver.set_deadlines(deadline, bulk_deadline);
}

void Client::admit(std::uint32_t slot) { parts_->slots.admit(slot); }

std::span<std::byte> Client::append(std::uint32_t slot, std::int64_t first_pos, std::uint32_t row_count) {
  return parts_->slots.append(slot, first_pos, row_count);
}

Resumption Client::resume(std::uint32_t slot, std::int64_t anchor_pos) {
  return parts_->slots.resume(slot, anchor_pos);
}

void Client::release(std::uint32_t slot) { parts_->slots.release(slot); }

const Round& Client::draft(std::span<const Ask> asks) {
  parts_->driver.begin(asks, Clock::now(), false);
  return wait();
}

void Client::submit(std::span<const Ask> asks) { parts_->driver.begin(asks, Clock::now(), true); }

const Round* Client::poll() { return parts_->driver.poll(Clock::now()); }

const Round& Client::wait() { return parts_->driver.wait(); }

std::optional<std::string> Client::worker_stats() { return parts_->driver.fetch_stats(); }

}  // namespace dspark
