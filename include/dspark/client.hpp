// The engine's side of dspark-v1. docs/client.md walks through it.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "dspark/drafter.hpp"

namespace dspark {

struct ClientOptions {
  /// tcp://, o1tcp://, o1rdma://, rdma:// or shm:// and HOST:PORT. A bare HOST:PORT takes the best that works.
  /// Several, with commas between them, are a pool. So is a name with several addresses of one family.
  std::string endpoint = "127.0.0.1:18620";
  /// The geometry, identities and position limit that the worker must accept.
  Spec spec;
  Mode mode = Mode::greedy;
  bool want_margins = false;
  /// Shown in the worker's log and metrics. Empty for HOST:PID.
  std::string name = {};
  std::chrono::microseconds deadline{50'000};
  /// For rounds that prefill or resync, which are cut to fit it. If it is shorter than `deadline`, that one counts.
  std::chrono::microseconds bulk_deadline{500'000};
  /// For one attempt to connect, and again for its HELLO.
  std::chrono::microseconds connect_timeout{1'000'000};
  /// How long `draft` and `wait` poll before they sleep.
  std::chrono::microseconds spin{1'000};
  /// If set, the client asks the worker for its spec, and `spec` above is not read. The fields given here must still
  /// suit the worker: the limits may be lower, and the rest must be equal. Without an identity here, the client follows
  /// a change of the worker's weights.
  std::optional<PartialSpec> ask_for_spec;
  /// The worker's shared secret. Empty for none.
  std::string key_file = {};
  /// Treats even a single address as a pool: the client leaves a worker that drains or is too slow.
  bool pool = false;
  /// Asked every 100 ms while a call waits for a reply, on the caller's thread. True gives up the round, as
  /// `disconnected`. It must not throw.
  std::function<bool()> is_interrupted = {};
  /// Takes the only session of a worker from an engine that is still connected. Otherwise the client waits until that
  /// engine has left. It does not apply in a pool.
  bool take_over = false;
};

/// One request's part of a round. The anchor's position is the end of the rows appended.
struct Ask {
  std::uint32_t slot = 0;
  /// Leave it out for a prefill chunk that is not the last: the rows are stored and nothing is drafted.
  std::optional<std::int32_t> anchor_token;
  /// How many drafts; 0 for all.
  std::uint8_t wanted = 0;
  /// How many drafts the engine verified last round, for the worker's acceptance figures.
  std::uint8_t verified = 0;
  /// In a sampled session: draw the drafts. Otherwise they are the best tokens.
  bool sample = false;
  /// A draw depends on this and on its position alone. Without one, the request gets a random seed.
  std::optional<std::int64_t> seed = {};
  /// The round waits for its drafts even if it brings a prompt, which the worker would otherwise store afterwards.
  bool awaited = false;
};

/// All but the first two mean "no drafts this round". The engine carries on, and the client catches the worker up.
enum class Outcome {
  drafted,
  stored,
  disconnected,
  timeout,
  breaker_open,
  /// The worker has not stored all of the slot's rows yet, or had no time for it. Ask again in the next round.
  deferred,
  worker_error,
  bad_reply,
  /// The slot was released while the round was in flight.
  released,
  /// No worker suits this client, and `Client::status` says why. It asks again every 10 s.
  disabled,
};

DSPARK_EXPORT std::string_view to_string(Outcome outcome);

/// The arrays are empty unless the outcome is `drafted`, and valid until the next round begins.
struct Drafts {
  Outcome outcome = Outcome::disconnected;
  /// How many rows the worker drafted from.
  std::uint32_t window_rows = 0;
  std::span<const std::int32_t> ids;
  std::span<const float> confidences;
  /// If wanted and offered.
  std::span<const float> margins;
  /// For a sampled ask, `kSupportSize` values per draft: the distribution that it was drawn from.
  std::span<const std::int32_t> support;
  std::span<const float> q;
};

struct Round {
  /// In the order of the asks.
  std::span<const Drafts> drafts;
  /// From the request's arrival at the worker to its sending the reply.
  std::uint32_t worker_us = 0;
};

/// Rows for one slot, to be copied.
struct RowRun {
  std::uint32_t slot = 0;
  std::int64_t first_pos = 0;
  /// The states of each row, perhaps of none. Of more than a window, the last window is kept.
  std::span<const std::byte> rows;
  /// Each row's token id. They are needed if the drafter reads tokens, and otherwise not read.
  std::span<const std::int32_t> tokens = {};
};

struct Resumption {
  /// The slot is decoding again, and needs no rows before its next ask.
  bool anchored = false;
  /// Otherwise it is in prefill, and needs the rows from this position on.
  std::int64_t prefill_from = 0;
};

struct ClientStatus {
  bool connected = false;
  bool disabled = false;
  /// The endpoint in use and why, or why there is none.
  std::string detail;
  /// What last went wrong with a round or the connection; empty if nothing has. It is a literal.
  std::string_view last_failure;
};

/// For one thread at a time. A call that is wrong for its slot's phase throws UsageError and changes nothing; trouble
/// with the worker or the network never throws. After a fork, every call in the child throws UsageError.
class DSPARK_EXPORT Client {
 public:
  /// Connects in the background. Throws ConfigError for bad options.
  explicit Client(const ClientOptions& options);
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client();

  /// Returns as soon as it is connected or disabled. Rounds need not wait for this.
  ClientStatus wait_ready(std::chrono::microseconds timeout);
  ClientStatus status() { return wait_ready({}); }
  /// With `ask_for_spec`, it is null until the worker has told it; slots and rounds throw UsageError meanwhile.
  [[nodiscard]] const Spec* spec();
  void set_deadlines(std::chrono::microseconds deadline, std::chrono::microseconds bulk_deadline);

  /// Asks for projected rows from now on, of any worker that offers them. Between rounds only. True if that takes a new
  /// connection, which `wait_ready` then waits for.
  bool prefer_projected_rows();
  /// What the rows to be appended must go through; null for whole rows. After `prefer_projected_rows`, call it before
  /// each round's rows are made, since only this call changes it. A change drops every window, and they refill.
  std::shared_ptr<const Projection> projection();
  /// Of the rows to be appended. Only `projection` changes it.
  [[nodiscard]] RowFormat row_format();

  /// Gives a free slot to a new request, which starts in prefill. Its first ask with an anchor starts it decoding.
  void admit(std::uint32_t slot);
  /// Gives the memory to write the rows of `row_count` positions into, at most a window, before the next round.
  /// They replace any from `first_pos` on. A gap is allowed in prefill, or before a whole window. Not for a slot
  /// whose round is in flight.
  std::span<std::byte> append(std::uint32_t slot, std::int64_t first_pos, std::uint32_t row_count);
  /// The same for many slots, each at most once. If one run is refused, none is appended.
  void append_batch(std::span<const RowRun> runs);
  /// For a request that comes back, after preemption or a restore, with its anchor at `anchor_pos`.
  Resumption resume(std::uint32_t slot, std::int64_t anchor_pos);
  /// For a request that has completed or been cancelled.
  void release(std::uint32_t slot);
  /// Commits the rings of the first `slot_count` slots in the background, and keeps them when they are released. That
  /// spares later requests their page faults. It holds until the projection changes.
  void keep_rings(std::uint32_t slot_count);

  /// A whole round on this thread.
  const Round& draft(std::span<const Ask> asks);
  /// Begins a round and returns at once; the send goes on by itself. Collect it before the next.
  /// `host_time` is what the caller has spent on the round so far. It counts only in the line of a slow round.
  void submit(std::span<const Ask> asks, std::chrono::nanoseconds host_time = {});
  /// Null while the round is in flight.
  const Round* poll();
  const Round& wait();

  /// The worker's STATS as JSON; nothing if it does not answer by the bulk deadline. Between rounds only.
  std::optional<std::string> worker_stats();

 private:
  struct Parts;
  Parts& parts();

  std::unique_ptr<Parts> parts_;
};

}  // namespace dspark
