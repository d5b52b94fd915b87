#include "dspark/client.hpp"

#include "base/allowance.hpp"
#include "base/fork_guard.hpp"
#include "client/background_thread.hpp"
#include "client/driver.hpp"
#include "client/offer_fetcher.hpp"
#include "dspark/error.hpp"
#include "protocol/spec_fields.hpp"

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
  if (!options.ask_for_spec) options.spec.geometry.validate();
  require_deadlines(options.deadline, options.bulk_deadline);
  require_time("connect_timeout", options.connect_timeout, microseconds{1});
  require_time("spin", options.spin, {});
  if ((options.ask_for_spec ? options.ask_for_spec->max_model_len : options.spec.max_model_len) == 0U)
    throw ConfigError("max_model_len is 0; give the engine's position limit");
  if (options.mode == Mode::sampled && options.want_margins) {
    throw ConfigError("a sampled session has no margins; turn want_margins off");
  }
  return options;
}

Spec spec_from(const ClientOptions& options, const protocol::Offer& offer) {
  return protocol::overlay(options.ask_for_spec.value_or(PartialSpec{}), offer.spec_for_one_engine());
}

}  // namespace

std::string_view to_string(Outcome outcome) {
  static constexpr std::array<std::string_view, 10> kNames = {"drafted",      "stored",   "disconnected", "timeout",
                                                              "breaker_open", "deferred", "worker_error", "bad_reply",
                                                              "released",     "disabled"};
  return kNames.at(static_cast<std::size_t>(outcome));
}

struct Client::Parts {
  /// All that needs the spec.
  struct Running {
    explicit Running(const ClientOptions& options)
        : slots(options.spec, 1), background(options, slots.resident_memory()), driver(options, slots, background) {
      // Best effort: RDMA pins the rings itself, and TCP works without.
      lock_in_memory(slots.resident_memory());
    }

    client::Slots slots;
    client::BackgroundThread background;
    client::Driver driver;
  };

  explicit Parts(const ClientOptions& given) : options(given) {
    options.spin = std::chrono::ceil<microseconds>(affordable_spin(given.spin, 1));
    if (options.ask_for_spec) {
      fetcher.emplace(options.endpoint, options.key_file, options.connect_timeout,
                      [given](const protocol::Offer& offer) {
                        return protocol::describe_mismatch(offer, spec_from(given, offer), given.mode);
                      });
    } else {
      started.emplace(options);
    }
  }

  /// Starts the rounds if the worker tells its spec by the deadline. Null if they have not started.
  Running* await_spec(Time deadline) {
    if (fetcher) take_offer(fetcher->wait_until(deadline));
    return started ? &*started : nullptr;
  }

  void take_offer(const client::OfferFetcher::Result& result) {
    no_spec_because = result.detail;
    has_answer = result.answered;
    if (!result.offer) return;
    fetcher.reset();
    options.spec = spec_from(options, *result.offer);
    try {
      options.spec.geometry.validate();
      started.emplace(options);
    } catch (const ConfigError& error) {
      no_spec_because = error.what();
    }
  }

  Running& rounds() {
    if (Running* const ready = await_spec({})) return *ready;
    throw UsageError(fmt::format("the client has no spec ({}); wait until it is ready", no_spec_because));
  }

  ForkGuard fork_guard;
  ClientOptions options;
  /// While the spec is being asked for. If a worker has answered and nothing has started, the client is disabled.
  std::optional<client::OfferFetcher> fetcher;
  bool has_answer = false;
  std::string no_spec_because;
  std::optional<Running> started;
};

Client::Client(const ClientOptions& options) : parts_(std::make_unique<Parts>(validated(options))) {}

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
  Parts::Running* const rounds = parts().await_spec(deadline);
  if (rounds == nullptr) return {false, parts().has_answer, parts().no_spec_because, {}};
  bool connected = rounds->driver.refresh_link();
  while (!connected && !rounds->background.is_disabled() && Clock::now() < deadline) {
    rounds->background.wait_for_session(deadline);
    connected = rounds->driver.refresh_link();
  }
  return {connected, rounds->background.is_disabled(), rounds->background.detail(), rounds->driver.last_failure()};
}

const Spec* Client::spec() {
  const Parts::Running* const rounds = parts().await_spec({});
  if (rounds == nullptr) return nullptr;
  Spec& spec = parts().options.spec;
  if (const client::Session& session = rounds->driver.session(); session.link) {
    spec.identity = session.identity;
    spec.markov_identity = session.markov_identity;
  }
  return &spec;
}

void Client::set_deadlines(std::chrono::microseconds deadline, std::chrono::microseconds bulk_deadline) {
  require_deadlines(deadline, bulk_deadline);
  parts().options.deadline = deadline;
  parts().options.bulk_deadline = bulk_deadline;
  if (parts().started) parts().started->driver.set_deadlines(deadline, bulk_deadline);
}

bool Client::prefer_projected_rows() { return parts().rounds().driver.prefer_projection(); }

std::shared_ptr<const Projection> Client::projection() {
  const auto& fetched = parts().rounds().driver.follow_projection();
  return fetched ? std::shared_ptr<const Projection>(fetched, &fetched->view) : nullptr;
}

void Client::admit(std::uint32_t slot) { parts().rounds().slots.admit(slot); }

std::span<std::byte> Client::append(std::uint32_t slot, std::int64_t first_pos, std::uint32_t row_count) {
  return parts().rounds().slots.append(slot, first_pos, row_count);
}

void Client::append_batch(std::span<const RowRun> runs) { parts().rounds().slots.append_batch(runs); }

Resumption Client::resume(std::uint32_t slot, std::int64_t anchor_pos) {
  return parts().rounds().slots.resume(slot, anchor_pos);
}

void Client::release(std::uint32_t slot) { parts().rounds().slots.release(slot); }

const Round& Client::draft(std::span<const Ask> asks) {
  parts().rounds().driver.begin(asks, Clock::now(), false);
  return wait();
}

void Client::submit(std::span<const Ask> asks) { parts().rounds().driver.begin(asks, Clock::now(), true); }

const Round* Client::poll() { return parts().rounds().driver.poll(Clock::now()); }

const Round& Client::wait() { return parts().rounds().driver.wait(); }

std::optional<std::string> Client::worker_stats() {
  Parts::Running* const rounds = parts().await_spec({});
  return rounds != nullptr ? rounds->driver.fetch_stats() : std::nullopt;
}

}  // namespace dspark
