#include "dspark/engine_core.hpp"

#include <fmt/format.h>

#include "base/fork_guard.hpp"
#include "dspark/error.hpp"
#include "engine/fitted_deadline.hpp"
#include "engine/proposals.hpp"
#include "engine/windows.hpp"
#include "protocol/window.hpp"

namespace dspark {
namespace {

using engine::Pass;

template <typename... Args>
void require(bool holds, fmt::format_string<Args...> complaint, Args&&... args) {
  if (!holds) throw UsageError(fmt::format(complaint, std::forward<Args>(args)...));
}

const EngineOptions& validated(const EngineOptions& options) {
  constexpr std::uint32_t kMostRequests = 1 << 16;
  if (options.max_requests == 0 || options.max_requests > kMostRequests || options.max_drafts == 0 ||
      options.max_drafts > UINT8_MAX || options.vocab_size == 0 || options.vocab_size > INT32_MAX) {
    throw ConfigError(
        fmt::format("give max_requests from 1 to {}, max_drafts from 1 to {}, and the target's vocab_size",
                    kMostRequests, UINT8_MAX));
  }
  return options;
}

}  // namespace

class EngineCore::Parts {
 public:
  Parts(Client& client, const EngineOptions& options)
      : windows(client, options),
        proposals(options),
        client_(&client),
        options_(options),
        asked_(options.max_requests) {
    asks_.reserve(kMaxExtendedSlots);
    passes_.reserve(kMaxExtendedSlots);
    if (options.max_deadline) deadline_.emplace(*options.max_deadline);
    follow_client();
  }

  [[nodiscard]] std::uint32_t checked(std::int64_t request) const {
    require(request >= 0 && request < options_.max_requests, "there is no request {}; max_requests is {}", request,
            options_.max_requests);
    return static_cast<std::uint32_t>(request);
  }

  void forget_drafts(std::uint32_t request) {
    proposals.clear(request);
    asked_[request] = false;
  }

  StepPlan plan(std::span<const std::int64_t> requests) {
    for (const std::int64_t request : requests) proposals.use_up(checked(request));
    follow_client();
    return {++planned_, format_number_, spec_ != nullptr};
  }

  void submit(const StepPlan& plan, const TargetStep& step) {
    check_shape(step);
    finish_round();
    follow_client();
    if (!plan.needs_rows || plan.format_number != format_number_) return;
    require(step.rows.size() == step.tokens.size() * windows.format().states_bytes,
            "the step has {} tokens and {} bytes of rows, but a row has {}", step.tokens.size(), step.rows.size(),
            windows.format().states_bytes);
    if (plan.number != stored_ + 1) windows.forget_cached_rows();
    windows.store(step);
    stored_ = plan.number;
    for (std::size_t i = 0; i < step.requests.size(); ++i) add_ask(step, i);
    if (!asks_.empty()) begin_round();
  }

  void collect(std::span<const std::int64_t> requests) {
    if (std::ranges::any_of(requests, [this](std::int64_t request) { return asked_[checked(request)]; })) {
      finish_round();
    }
  }

  void finish_round() {
    if (!std::exchange(is_in_flight_, false)) return;
    const Time waiting_since = Clock::now();
    const Round& round = client_->wait();
    const Time now = Clock::now();
    ++figures.waits;
    figures.total_wait += now - waiting_since;
    figures.longest_wait = std::max(figures.longest_wait, now - waiting_since);
    take_drafts(round, now - began_);
  }

  ForkGuard fork_guard;
  engine::Windows windows;
  engine::Proposals proposals;
  std::shared_ptr<const Projection> projection;
  EngineFigures figures;

 private:
  /// Takes up a spec that has arrived, or another projection.
  void follow_client() {
    const bool had_spec = spec_ != nullptr;
    if (!had_spec) {
      const Spec* spec = client_->spec();
      if (spec == nullptr) return;
      require(options_.first_slot < spec->geometry.max_slots, "there is no slot {}; max_slots is {}",
              options_.first_slot, spec->geometry.max_slots);
      spec_ = spec;
      if (options_.projected_rows) client_->prefer_projected_rows();
    }
    std::shared_ptr<const Projection> current = client_->projection();
    if (had_spec && current == projection) return;
    projection = std::move(current);
    ++format_number_;
    windows.start_over(*spec_);
  }

  void check_shape(const TargetStep& step) const {
    const std::size_t count = step.requests.size();
    for (const auto& values : {step.first_positions, step.rejected, step.anchors, step.samples, step.seeds}) {
      require(values.size() == count, "the step has {} requests, but an array with {} values", count, values.size());
    }
    require(step.starts.size() == count + 1 && step.starts[0] >= 0 && step.starts[count] <= std::ssize(step.tokens),
            "starts must have {} values, within the step's {} tokens", count + 1, step.tokens.size());
    require(options_.kv_block_size == 0 || step.kv_places.size() == step.tokens.size(),
            "the step has {} tokens and {} KV places", step.tokens.size(), step.kv_places.size());
    for (std::size_t i = 0; i < count; ++i) {
      const std::uint32_t request = checked(step.requests[i]);
      require(step.starts[i] < step.starts[i + 1] && step.rejected[i] >= 0 &&
                  step.rejected[i] < step.starts[i + 1] - step.starts[i] &&
                  std::in_range<std::uint32_t>(step.first_positions[i]),
              "request {} must keep at least one token, at a position from 0 on", request);
    }
  }

  /// Gives how many of the request's drafts the pass has verified.
  std::uint32_t count_verdicts(const Pass& pass) {
    const std::uint32_t verified = std::min(proposals.used(pass.request), pass.token_count - 1);
    figures.verified_rounds += verified > 0 ? 1 : 0;
    figures.verified_drafts += verified;
    figures.accepted_drafts += std::min(pass.kept.size() - 1, verified);
    return verified;
  }

  void add_ask(const TargetStep& step, std::size_t index) {
    const Pass pass = Pass::of(step, index);
    const std::uint32_t verified = count_verdicts(pass);
    const Geometry& geometry = spec_->geometry;
    const bool is_in_range = pass.kept.end <= spec_->max_model_len && step.anchors[index] < geometry.vocab_size;
    const std::optional<std::uint32_t> slot = windows.slot_after(pass);
    if (!is_in_range || !slot) {
      (is_in_range ? figures.no_slot : figures.out_of_range) += pass.anchor ? 1 : 0;
      return;
    }
    asks_.push_back({.slot = *slot,
                     .anchor_token = pass.anchor,
                     .wanted = static_cast<std::uint8_t>(std::min(options_.max_drafts, geometry.num_spec)),
                     .verified = static_cast<std::uint8_t>(verified),
                     .sample = pass.anchor && step.samples[index] != 0,
                     .seed = step.seeds[index]});
    passes_.push_back(pass);
  }

  void begin_round() {
    if (deadline_) {
      using std::chrono::microseconds;
      client_->set_deadlines(std::chrono::ceil<microseconds>(deadline_->get()),
                             std::chrono::ceil<microseconds>(deadline_->longest()));
    }
    began_ = Clock::now();
    try {
      client_->submit(asks_);
    } catch (const UsageError&) {
      asks_.clear();
      passes_.clear();
      throw;
    }
    is_in_flight_ = true;
    for (const Ask& ask : asks_) windows.begin_flight(ask.slot);
    for (const Pass& pass : passes_) asked_[pass.request] = true;
  }

  void take_drafts(const Round& round, Duration round_time) {
    bool any_drafted = false;
    for (std::size_t i = 0; i < passes_.size(); ++i) {
      const Pass& pass = passes_[i];
      const Drafts& drafts = round.drafts[i];
      ++figures.outcomes.at(static_cast<std::size_t>(drafts.outcome));
      const bool is_same_request = asked_[pass.request];
      asked_[pass.request] = false;
      if (!is_same_request || drafts.outcome != Outcome::drafted) continue;
      any_drafted = true;
      figures.short_windows += protocol::is_partial(drafts.window_rows, pass.kept.end, spec_->geometry.window) ? 1 : 0;
      proposals.offer(pass.request, proposals.keep(pass.request, drafts));
    }
    if (deadline_) any_drafted ? deadline_->met(round_time) : deadline_->forget();
    windows.end_flights();
    asks_.clear();
    passes_.clear();
  }

  Client* client_;
  EngineOptions options_;
  /// Null until a worker has told it.
  const Spec* spec_ = nullptr;
  std::optional<engine::FittedDeadline> deadline_;
  std::uint32_t format_number_ = 0;
  /// The numbers of the last plan, and of the last whose rows were stored.
  std::uint64_t planned_ = 0;
  std::uint64_t stored_ = 0;

  // The round that is being made, or is in flight.
  std::vector<Ask> asks_;
  std::vector<Pass> passes_;
  /// For each request, whether it is in that round.
  std::vector<bool> asked_;
  bool is_in_flight_ = false;
  Time began_;
};

EngineCore::EngineCore(Client& client, const EngineOptions& options)
    : parts_(std::make_unique<Parts>(client, validated(options))) {}

// A forked copy has none of the threads.
EngineCore::~EngineCore() {
  if (parts_->fork_guard.is_in_child()) std::ignore = parts_.release();
}

void EngineCore::add_request(std::uint32_t request, const NewRequest& added) {
  parts_->forget_drafts(parts_->checked(request));
  parts_->windows.add_request(request, added);
}

void EngineCore::remove_request(std::uint32_t request) {
  parts_->forget_drafts(parts_->checked(request));
  parts_->windows.remove_request(request);
}

void EngineCore::copy_kv_block(std::int64_t from, std::int64_t to) { parts_->windows.copy_kv_block(from, to); }

StepPlan EngineCore::plan(std::span<const std::int64_t> requests) { return parts_->plan(requests); }

std::shared_ptr<const Projection> EngineCore::projection() const { return parts_->projection; }

void EngineCore::submit(const StepPlan& plan, const TargetStep& step) { parts_->submit(plan, step); }

void EngineCore::collect(std::span<const std::int64_t> requests) { parts_->collect(requests); }

void EngineCore::finish_round() { parts_->finish_round(); }

Proposal EngineCore::proposal(std::uint32_t request) const {
  return parts_->proposals.offered(parts_->checked(request));
}

const EngineFigures& EngineCore::figures() const { return parts_->figures; }

void EngineCore::reset_figures() { parts_->figures = {}; }

MemoryShares EngineCore::memory() const { return parts_->windows.shares(); }

}  // namespace dspark
