#include "dspark/client.hpp"

#include <climits>

#include "base/allowance.hpp"
#include "base/fork_guard.hpp"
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

/// A host's name loses its front if it is too long, since those of a fleet differ at the end.
std::string host_and_pid() {
  std::array<char, HOST_NAME_MAX + 1> host{};
  ::gethostname(host.data(), host.size());
  const std::string name = fmt::format("{}:{}", unpadded(host), ::getpid());
  return name.substr(name.size() - std::min(name.size(), protocol::Hello{}.name.size()));
}

ClientOptions completed(ClientOptions options) {
  if (!options.ask_for_spec) options.spec.geometry.validate();
  require_deadlines(options.deadline, options.bulk_deadline);
  require_time("connect_timeout", options.connect_timeout, microseconds{1});
  require_time("spin", options.spin, {});
  if ((options.ask_for_spec ? options.ask_for_spec->max_model_len : options.spec.max_model_len) == 0U)
    throw ConfigError("max_model_len is 0; give the engine's position limit");
  if (options.mode == Mode::sampled && options.want_margins) {
    throw ConfigError("a sampled session has no margins; turn want_margins off");
  }
  if (options.name.empty()) options.name = host_and_pid();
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
  /// What the calls for slots and rounds work on.
  struct Rounds {
    client::Slots& slots;
    client::Driver& driver;
  };

  explicit Parts(const ClientOptions& given) : options(given), background(given) {
    options.spin = std::chrono::ceil<microseconds>(affordable_spin(given.spin, 1));
    options.ask_for_spec ? background.seek_offer() : start();
  }

  void start() {
    slots.emplace(options.spec, 1);
    // Best effort: RDMA pins the rings itself, and TCP works without.
    lock_in_memory(slots->resident_memory());
    driver.emplace(options, *slots, background);
    background.seek_session(options.spec, slots->resident_memory());
  }

  /// Starts the rounds if a worker tells its spec by the deadline. Nothing if they have not started.
  std::optional<Rounds> await_spec(Time deadline) {
    if (!driver && !unusable_spec) take_offer(background.await(deadline).offer);
    return slots && driver ? std::optional(Rounds{*slots, *driver}) : std::nullopt;
  }

  void take_offer(const std::optional<protocol::Offer>& offer) try {
    if (!offer) return;
    options.spec = client::spec_from(options.ask_for_spec.value_or(PartialSpec{}), *offer);
    options.spec.geometry.validate();
    start();
  } catch (const ConfigError& error) {
    unusable_spec = error.what();
  }

  ClientStatus status(bool connected) {
    client::BackgroundThread::Report report = background.await({});
    return {connected, report.disabled || unusable_spec, unusable_spec.value_or(std::move(report.detail)),
            driver ? driver->last_failure() : ""};
  }

  Rounds rounds() {
    if (const std::optional<Rounds> ready = await_spec({})) return *ready;
    throw UsageError(fmt::format("the client has no spec ({}); wait until it is ready", status(false).detail));
  }

  ForkGuard fork_guard;
  ClientOptions options;
  /// Why the spec that a worker told cannot be used.
  std::optional<std::string> unusable_spec;
  // The slots and the driver need the spec. The background's links may use the slots' memory, so it ends first.
  std::optional<client::Slots> slots;
  client::BackgroundThread background;
  std::optional<client::Driver> driver;
};

Client::Client(const ClientOptions& options) : parts_(std::make_unique<Parts>(completed(options))) {}

// A forked copy has none of the threads, and shares the rows and the connection with its parent.
Client::~Client() {
  if (parts_->fork_guard.is_in_child()) std::ignore = parts_.release();
}

Client::Parts& Client::parts() {
  if (parts_->fork_guard.is_in_child())
    throw UsageError("this client was made before a fork; make a new one in the child");
  return *parts_;
}

ClientStatus Client::wait_ready(std::chrono::microseconds timeout) {
  const Time deadline = Clock::now() + std::clamp(timeout, {}, kLongestTime);
  const std::optional<Parts::Rounds> rounds = parts().await_spec(deadline);
  if (rounds) rounds->driver.await_late_reply(deadline);
  bool connected = rounds && rounds->driver.refresh_link(Clock::now());
  while (rounds && !connected && Clock::now() < deadline && !parts().background.await(deadline).disabled) {
    connected = rounds->driver.refresh_link(Clock::now());
  }
  return parts().status(connected);
}

const Spec* Client::spec() {
  const std::optional<Parts::Rounds> rounds = parts().await_spec({});
  if (!rounds) return nullptr;
  Spec& spec = parts().options.spec;
  if (const auto& identities = rounds->driver.identities()) std::tie(spec.identity, spec.markov_identity) = *identities;
  return &spec;
}

void Client::set_deadlines(std::chrono::microseconds deadline, std::chrono::microseconds bulk_deadline) {
  require_deadlines(deadline, bulk_deadline);
  parts().options.deadline = deadline;
  parts().options.bulk_deadline = bulk_deadline;
  if (std::optional<client::Driver>& driver = parts().driver) driver->set_deadlines(deadline, bulk_deadline);
}

bool Client::prefer_projected_rows() { return parts().rounds().driver.prefer_projection(); }

std::shared_ptr<const Projection> Client::projection() {
  const auto& fetched = parts().rounds().driver.follow_projection();
  return fetched ? std::shared_ptr<const Projection>(fetched, &fetched->view) : nullptr;
}

RowFormat Client::row_format() { return parts().rounds().slots.format(); }

void Client::admit(std::uint32_t slot) { parts().rounds().slots.admit(slot); }

std::span<std::byte> Client::append(std::uint32_t slot, std::int64_t first_pos, std::uint32_t row_count) {
  return parts().rounds().slots.append(slot, first_pos, row_count);
}

void Client::append_batch(std::span<const RowRun> runs) { parts().rounds().slots.append_batch(runs); }

Resumption Client::resume(std::uint32_t slot, std::int64_t anchor_pos) {
  return parts().rounds().slots.resume(slot, anchor_pos);
}

void Client::release(std::uint32_t slot) { parts().rounds().slots.release(slot); }

void Client::keep_rings(std::uint32_t slot_count) { parts().rounds().slots.keep_rings(slot_count); }

const Round& Client::draft(std::span<const Ask> asks) {
  parts().rounds().driver.begin(asks, Clock::now(), false);
  return wait();
}

void Client::submit(std::span<const Ask> asks, std::chrono::nanoseconds host_time) {
  parts().rounds().driver.begin(asks, Clock::now(), true, host_time);
}

const Round* Client::poll() { return parts().rounds().driver.poll(Clock::now()); }

const Round& Client::wait() { return parts().rounds().driver.wait(); }

std::optional<std::string> Client::worker_stats() {
  const std::optional<Parts::Rounds> rounds = parts().await_spec({});
  return rounds ? rounds->driver.fetch_stats() : std::nullopt;
}

}  // namespace dspark
