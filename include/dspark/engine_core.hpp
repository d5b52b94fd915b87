// What every engine needs between its steps and a `Client`. docs/engines.md walks through it.
#pragma once

#include <array>
#include <vector>

#include "dspark/client.hpp"

namespace dspark {

/// For `dsparkd replay`. The files hold users' prompts and answers.
struct RecordingOptions {
  /// It is made if it is missing, and gets a safetensors file for each request.
  std::string folder;
  /// Of the requests, evenly and from the first on.
  double share = 0.1;
  /// Recording ends before the folder's files, earlier ones too, would exceed this.
  std::size_t max_bytes = std::size_t{1} << 30;
};

struct EngineOptions {
  /// The engine numbers its running requests below this, and may reuse a number.
  std::uint32_t max_requests = 1;
  /// The most drafts that the engine verifies for one request.
  std::uint32_t max_drafts = 1;
  /// The target's. A request's drafts end before a token that lies beyond it.
  std::uint32_t vocab_size = 0;
  /// The core has the client's slots from this one on.
  std::uint32_t first_slot = 0;
  /// Calls `Client::prefer_projected_rows` as soon as a worker has told its spec.
  bool projected_rows = true;
  /// Tokens in a block of the engine's KV cache. 0 for no row cache.
  std::uint32_t kv_block_size = 0;
  /// For the windows and the row cache together. By default, a quarter of what the process may still use.
  std::optional<std::size_t> memory_bytes = {};
  /// The most of that which goes to the row cache.
  std::size_t row_cache_bytes = std::size_t{4} << 30;
  /// Commits the windows' memory a little ahead of its use and never gives it back, so that no step takes page faults.
  bool keep_memory = true;
  /// If given, the client's deadline follows the worker's recent times, up to this.
  std::optional<std::chrono::microseconds> max_deadline = {};
  /// How many drafts to verify for every request. By default, as many as pay, down to none.
  std::optional<std::uint32_t> drafts = {};
  /// 2 has two groups of requests take turns, and nothing does so when it pays. The engine must follow
  /// `StepPlan::groups`.
  std::optional<std::uint32_t> groups = 1;
  /// For each number of drafts from 0 on, the most requests for which the engine has a graph of that width. Steps of
  /// up to the largest graph's tokens then keep to those widths.
  std::vector<std::uint32_t> graph_requests = {};
  /// A recording needs whole rows, so `projected_rows` is then not read.
  std::optional<RecordingOptions> recording = {};
};

struct NewRequest {
  /// The tokens that come before its first draft: its prompt, and after a preemption its answer so far.
  std::int64_t prefill_tokens = 0;
  /// The KV blocks that it has so far, in order. The rows of a cached prefix are found by them.
  std::span<const std::int64_t> kv_blocks = {};
  /// Its user gave a seed. All its drafts are then verified in every round, so that timing cannot change its text.
  bool is_seeded = false;
  /// Its prefill tokens, if they are at hand. Only a recording reads them, for those that a prefix hit does not run.
  std::span<const std::int32_t> tokens = {};
};

/// What the core needs of one step.
struct StepPlan {
  /// Counts the plans. A step that is never submitted empties the row cache, whose KV blocks it may have rewritten.
  std::uint64_t number = 0;
  /// Names the row format and the projection that the step's rows must have. Rows of an earlier one are dropped.
  std::uint32_t format_number = 0;
  /// Otherwise the engine need not copy or submit the step.
  bool needs_rows = false;
  /// Otherwise nobody waits for the step, which is best submitted once the next has been launched.
  bool brings_drafts = false;
  /// 0 while only seeded requests get drafts. With 2, the engine should give each step half of its requests in turn,
  /// and likewise submit a step once the next has been launched.
  std::uint32_t groups = 0;
};

/// One pass of the target. The first arrays have a value for each request, and the next three for each token that ran.
struct TargetStep {
  std::span<const std::int64_t> requests;
  /// Where each request's tokens start, and then where the last one's end.
  std::span<const std::int64_t> starts;
  std::span<const std::int64_t> first_positions;
  /// How many of its last tokens did not stand.
  std::span<const std::int64_t> rejected;
  /// The token that the target chose after those that stood; -1 in the middle of a prefill.
  std::span<const std::int64_t> anchors;
  /// Not 0 to have its drafts drawn, with its seed. Only for a sampled client.
  std::span<const std::int64_t> samples;
  std::span<const std::int64_t> seeds;

  /// Where the token's keys and values lie: its block × `kv_block_size` + its offset. Empty without a row cache.
  std::span<const std::int64_t> kv_places;
  std::span<const std::int32_t> tokens;
  /// The states of each row, as `Client::append_batch` takes them.
  std::span<const std::byte> rows;
  /// How long the target took for this step alone, sampling included.
  std::chrono::nanoseconds target_time{};
};

/// The drafts that a request should verify next, perhaps none. Valid until the next call of the core.
struct Proposal {
  std::span<const std::int32_t> ids;
  /// That each stands if those before it do, by what was accepted so far.
  std::span<const float> chances;
  /// If they were drawn, `kSupportSize` values for each. The likeliest token that the target has is repeated, with its
  /// q, in the place of those that it lacks; the q of the distinct tokens then need normalising.
  std::span<const std::int32_t> support;
  std::span<const float> q;
  /// If it is not 0, every request of the step should verify so many, with any tokens as fillers, to keep its graph.
  std::uint32_t width = 0;
};

/// The KV blocks whose rows the row cache no longer has. An engine that computes them again makes windows whole.
struct LostRows {
  bool all = false;
  std::vector<std::int64_t> kv_blocks = {};
};

/// A round is one request's part of one step.
struct EngineFigures {
  /// Rounds that the client was asked, by `Outcome`.
  std::array<std::uint64_t, static_cast<std::size_t>(Outcome::disabled) + 1> outcomes{};
  /// Rounds that it was not: for want of a slot, with a position or token beyond the drafter's, or while drafting was
  /// off.
  std::uint64_t no_slot = 0;
  std::uint64_t out_of_range = 0;
  std::uint64_t paused = 0;
  /// Drafted rounds whose window had fewer rows than the request has positions for.
  std::uint64_t short_windows = 0;
  /// Rounds that verified drafts, those drafts, and how many of them stood.
  std::uint64_t verified_rounds = 0;
  std::uint64_t verified_drafts = 0;
  std::uint64_t accepted_drafts = 0;
  /// The same drafts by their position in a round. Fillers are not counted.
  std::array<std::uint64_t, UINT8_MAX> verified_by_position{};
  std::array<std::uint64_t, UINT8_MAX> accepted_by_position{};
  /// What the steps that decoded took, and an estimate of what their tokens would have taken with no drafter. The
  /// second over the first is the gain.
  std::chrono::nanoseconds decode_time{};
  std::chrono::nanoseconds undrafted_time{};
  /// How often and how long the engine's thread waited for the worker.
  std::uint64_t waits = 0;
  std::chrono::nanoseconds total_wait{};
  std::chrono::nanoseconds longest_wait{};
};

/// How the memory is divided. All are 0 until a worker has told its spec.
struct MemoryShares {
  std::uint32_t slots = 0;
  std::size_t window_bytes = 0;
  std::size_t row_cache_bytes = 0;
};

/// Gives an engine's requests slots and whole windows, and turns its steps into drafts. For one thread at a time.
/// Wrong calls throw UsageError; trouble with the worker only costs drafts.
class DSPARK_EXPORT EngineCore {
 public:
  /// The client need not have a worker or a spec yet. It must outlive every call, and a request keeps its slot there
  /// until it is removed.
  EngineCore(Client& client, const EngineOptions& options);
  EngineCore(const EngineCore&) = delete;
  EngineCore& operator=(const EngineCore&) = delete;
  ~EngineCore();

  /// For a new request, or one that comes back after preemption. It replaces whichever had that number.
  void add_request(std::uint32_t request, const NewRequest& added);
  void remove_request(std::uint32_t request);
  /// Its first KV blocks, if they were not known when it was added, or are now others with the same contents. A radix
  /// cache swaps them when two requests have computed one prefix.
  void set_kv_blocks(std::uint32_t request, std::span<const std::int64_t> kv_blocks);
  /// The engine has copied one KV block to another, as it does for a prefix hit that ends inside a block.
  void copy_kv_block(std::int64_t from, std::int64_t to);
  /// Since the last call.
  LostRows take_lost_rows();
  /// Changes `EngineOptions::drafts`. With 0, steps need no rows.
  void set_drafts(std::optional<std::uint32_t> drafts);

  /// Call it for every step, before its rows are made. The step uses up the drafts of its `requests`.
  StepPlan plan(std::span<const std::int64_t> requests);
  /// What the rows of the last plan must go through; null for whole rows.
  [[nodiscard]] std::shared_ptr<const Projection> projection() const;
  /// Stores the step's rows, begins a round and returns. It first collects the round before, if that brings drafts.
  void submit(const StepPlan& plan, const TargetStep& step);
  /// Waits for the round in flight, up to its deadline, if it brings drafts for any of these requests.
  void collect(std::span<const std::int64_t> requests);
  /// Waits for any round in flight, which leaves the client free for other calls.
  void finish_round();
  [[nodiscard]] Proposal proposal(std::uint32_t request) const;

  /// Since the last `reset_figures`.
  [[nodiscard]] const EngineFigures& figures() const;
  void reset_figures();
  [[nodiscard]] MemoryShares memory() const;

 private:
  class Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace dspark
