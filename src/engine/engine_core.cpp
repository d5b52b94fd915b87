#include "dspark/engine_core.hpp"

#include <fmt/format.h>

#include "base/fork_guard.hpp"
#include "dspark/error.hpp"
#include "engine/recording/recorder.hpp"
#include "engine/rounds.hpp"

namespace dspark {
namespace {

using engine::Cadence;
using engine::Pass;
using Use = engine::Rounds::Use;

/// Rows are still stored for so many steps without a worker, so that a reconnect or a failover leaves the windows
/// whole.
constexpr std::uint64_t kStepsStoredWithoutWorker = 64;

template <typename... Args>
void require(bool holds, fmt::format_string<Args...> complaint, Args&&... args) {
  if (!holds) throw UsageError(fmt::format(complaint, std::forward<Args>(args)...));
}

const EngineOptions& validated(const EngineOptions& options) {
  const auto require_within = [](std::string_view name, std::uint32_t value, std::uint32_t most) {
    if (value == 0 || value > most) throw ConfigError(fmt::format("{} is {}; give from 1 to {}", name, value, most));
  };
  require_within("max_requests", options.max_requests, 1 << 16);
  require_within("max_drafts", options.max_drafts, UINT8_MAX);
  require_within("vocab_size", options.vocab_size, INT32_MAX);
  require_within("groups", options.groups.value_or(1), 2);
  return options;
}

}  // namespace

class EngineCore::Parts {
 public:
  Parts(Client& client, const EngineOptions& options)
      : windows(client, options),
        policy(options),
        proposals(options, policy.acceptance()),
        rounds(client, options, {windows, proposals, policy, figures}),
        client_(&client),
        options_(options),
        requests_(options.max_requests) {
    if (options.recording) recorder.emplace(*options.recording, options.max_requests);
    follow_client();
  }

  [[nodiscard]] std::uint32_t checked(std::int64_t request) const {
    require(request >= 0 && request < options_.max_requests, "there is no request {}; max_requests is {}", request,
            options_.max_requests);
    return static_cast<std::uint32_t>(request);
  }

  void reset_request(std::uint32_t request, bool is_seeded) {
    proposals.clear(checked(request));
    decoding_ -= requests_[request].is_decoding ? 1 : 0;
    requests_[request] = {.is_seeded = is_seeded};
  }

  StepPlan plan(std::span<const std::int64_t> requests) {
    bool any_is_seeded = false;
    for (const std::int64_t request : requests) {
      proposals.use_up(checked(request));
      any_is_seeded |= requests_[request].is_seeded;
    }
    const std::optional<Outcome> absence = look_for_worker();
    follow_client();
    StepPlan plan{++planned_, format_number_};
    if (policy.fixed_drafts() == 0U) {
      figures.paused += requests.size();
    } else if (absence) {
      figures.outcomes.at(static_cast<std::size_t>(*absence)) += requests.size();
      plan.needs_rows = spec_ != nullptr && steps_without_worker_++ < kStepsStoredWithoutWorker;
    } else {
      plan.needs_rows = true;
      plan.groups = policy.cadence() == Cadence::no_drafts ? 0 : policy.cadence() == Cadence::one_group ? 1 : 2;
      plan.brings_drafts = plan.groups > 0 || any_is_seeded;
    }
    return plan;
  }

  void submit(const StepPlan& plan, const TargetStep& step) {
    check_shape(step);
    const Time ended_at = Clock::now();
    const bool can_ask = rounds.prepare(plan.brings_drafts);
    has_worker_ = has_worker_ && !rounds.take_absence();
    follow_client();
    if (!plan.needs_rows || plan.format_number != format_number_) return;
    require(step.rows.size() == step.tokens.size() * windows.format().states_bytes,
            "the step has {} tokens and {} bytes of rows, but a row has {}", step.tokens.size(), step.rows.size(),
            windows.format().states_bytes);
    if (plan.number != stored_ + 1) windows.forget_cached_rows();
    windows.store(step);
    stored_ = plan.number;

    unasked_ = 0;
    const engine::Progress progress = progress_of(step);
    for (std::size_t i = 0; i < step.requests.size(); ++i) take_pass(plan, step, i, can_ask && has_worker_);
    if (!has_worker_) return;
    if (can_ask) rounds.begin(unasked_, spec_->geometry.window);
    const engine::StepTime time{static_cast<std::uint32_t>(step.requests.size()),
                                static_cast<std::uint32_t>(step.tokens.size()), step.target_time,
                                progress.decoding_requests > 0, ended_at};
    if (std::exchange(timed_, plan.number) + 1 == plan.number) {
      const engine::Gain gain = policy.gain_of(time, progress, decoding_);
      figures.decode_time += gain.taken;
      figures.undrafted_time += gain.undrafted;
    }
    policy.step_ran(time, decoding_);
  }

  void collect(std::span<const std::int64_t> requests) {
    const auto is_expected = [this](std::int64_t request) { return proposals.is_expected(checked(request)); };
    if (rounds.is_awaited() && std::ranges::any_of(requests, is_expected)) rounds.finish();
  }

  ForkGuard fork_guard;
  EngineFigures figures;
  engine::Windows windows;
  engine::Policy policy;
  engine::Proposals proposals;
  engine::Rounds rounds;
  std::optional<engine::Recorder> recorder;
  std::shared_ptr<const Projection> projection;

 private:
  struct Request {
    bool is_seeded = false;
    bool is_decoding = false;
  };

  /// Nothing if there is one. The client is asked only after a round has found none.
  std::optional<Outcome> look_for_worker() {
    if (!rounds.take_absence() && has_worker_) return {};
    const ClientStatus status = client_->status();
    has_worker_ = status.connected;
    if (!has_worker_) return status.disabled ? Outcome::disabled : Outcome::disconnected;
    steps_without_worker_ = 0;
    return {};
  }

  /// Takes up a spec that has arrived, or another projection.
  void follow_client() {
    const bool had_spec = spec_ != nullptr;
    if (!had_spec) {
      const Spec* spec = client_->spec();
      if (spec == nullptr) return;
      require(options_.first_slot < spec->geometry.max_slots, "there is no slot {}; max_slots is {}",
              options_.first_slot, spec->geometry.max_slots);
      spec_ = spec;
      if (recorder) recorder->start(spec->geometry);
      if (options_.projected_rows && !recorder) client_->prefer_projected_rows();
    }
    std::shared_ptr<const Projection> current = client_->projection();
    if (had_spec && current == projection) return;
    projection = std::move(current);
    ++format_number_;
    windows.start_over(*spec_);
    // No block has been written yet, so none is worth computing again.
    if (planned_ == 0) windows.take_lost_rows();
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

  [[nodiscard]] engine::Progress progress_of(const TargetStep& step) const {
    engine::Progress progress;
    for (std::size_t i = 0; i < step.requests.size(); ++i) {
      const Pass pass = Pass::of(step, i);
      if (!requests_[pass.request].is_decoding) continue;
      ++progress.decoding_requests;
      progress.tokens_run += pass.token_count;
      progress.tokens_kept += pass.kept.size();
    }
    return progress;
  }

  void count_verdicts(std::uint32_t verified, std::uint32_t accepted) {
    figures.verified_rounds += verified > 0 ? 1 : 0;
    figures.verified_drafts += verified;
    figures.accepted_drafts += accepted;
    for (std::uint32_t place = 0; place < verified; ++place) ++figures.verified_by_position[place];
    for (std::uint32_t place = 0; place < accepted; ++place) ++figures.accepted_by_position[place];
  }

  /// Counts what the target made of one request's drafts, and asks for its next if there is a use for them.
  void take_pass(const StepPlan& plan, const TargetStep& step, std::size_t index, bool can_ask) {
    const Pass pass = Pass::of(step, index);
    Request& request = requests_[pass.request];
    const bool is_new = !request.is_decoding;
    request.is_decoding |= pass.anchor.has_value();
    decoding_ += is_new && request.is_decoding ? 1 : 0;
    const std::uint32_t verified = proposals.judge(pass);
    count_verdicts(verified, std::min(pass.kept.size() - 1, verified));
    if (recorder) recorder->add_pass(step, pass, verified, windows);

    const std::uint32_t wants_drafts = pass.anchor ? 1 : 0;
    const std::optional<Use> use = can_ask ? use_of_drafts(plan, request) : std::nullopt;
    if (!use) {
      figures.paused += has_worker_ ? wants_drafts : 0;
      return;
    }
    const Geometry& geometry = spec_->geometry;
    const bool is_in_range = pass.kept.end <= spec_->max_model_len && step.anchors[index] < geometry.vocab_size;
    const std::optional<std::uint32_t> slot = windows.slot_after(pass);
    if (!is_in_range || !slot) {
      (is_in_range ? figures.no_slot : figures.out_of_range) += wants_drafts;
      unasked_ += use == Use::probe ? 0 : wants_drafts;
      return;
    }
    const std::uint32_t wanted =
        std::min({options_.max_drafts, geometry.num_spec, policy.fixed_drafts().value_or(~0U)});
    rounds.add({.slot = *slot,
                .anchor_token = pass.anchor,
                .wanted = static_cast<std::uint8_t>(wanted),
                .verified = static_cast<std::uint8_t>(verified),
                .sample = pass.anchor && step.samples[index] != 0,
                .seed = step.seeds[index],
                .awaited = request.is_seeded},
               {pass, *use, is_new});
  }

  [[nodiscard]] std::optional<Use> use_of_drafts(const StepPlan& plan, const Request& request) const {
    if (plan.brings_drafts && request.is_seeded) return Use::all;
    if (plan.groups > 0) return policy.fixed_drafts() ? Use::all : Use::chosen;
    const bool is_probed =
        policy.is_probing() && request.is_decoding && rounds.size() < engine::Policy::kProbedRequests;
    return is_probed ? std::optional(Use::probe) : std::nullopt;
  }

  Client* client_;
  EngineOptions options_;
  /// Null until a worker has told it.
  const Spec* spec_ = nullptr;
  bool has_worker_ = false;
  std::uint64_t steps_without_worker_ = 0;
  std::uint32_t format_number_ = 0;
  /// The numbers of the last plan, of the last whose rows were stored, and of the last that the policy was told of.
  std::uint64_t planned_ = 0;
  std::uint64_t stored_ = 0;
  std::uint64_t timed_ = 0;
  std::vector<Request> requests_;
  /// How many of them are past their prefill.
  std::uint32_t decoding_ = 0;
  /// How many of the step at hand should have had drafts, but cannot be asked for.
  std::uint32_t unasked_ = 0;
};

EngineCore::EngineCore(Client& client, const EngineOptions& options)
    : parts_(std::make_unique<Parts>(client, validated(options))) {}

// A forked copy has none of the threads.
EngineCore::~EngineCore() {
  if (parts_->fork_guard.is_in_child()) std::ignore = parts_.release();
}

void EngineCore::add_request(std::uint32_t request, const NewRequest& added) {
  parts_->reset_request(request, added.is_seeded);
  parts_->windows.add_request(request, added);
  if (parts_->recorder) parts_->recorder->add_request(request, added);
}

void EngineCore::remove_request(std::uint32_t request) {
  parts_->reset_request(request, false);
  if (parts_->recorder) parts_->recorder->remove_request(request);
  parts_->windows.remove_request(request);
}

void EngineCore::set_kv_blocks(std::uint32_t request, std::span<const std::int64_t> kv_blocks) {
  parts_->windows.set_kv_blocks(parts_->checked(request), kv_blocks);
}

void EngineCore::copy_kv_block(std::int64_t from, std::int64_t to) { parts_->windows.copy_kv_block(from, to); }

LostRows EngineCore::take_lost_rows() { return parts_->windows.take_lost_rows(); }

void EngineCore::set_drafts(std::optional<std::uint32_t> drafts) { parts_->policy.fix_drafts(drafts); }

StepPlan EngineCore::plan(std::span<const std::int64_t> requests) { return parts_->plan(requests); }

std::shared_ptr<const Projection> EngineCore::projection() const { return parts_->projection; }

void EngineCore::submit(const StepPlan& plan, const TargetStep& step) { parts_->submit(plan, step); }

void EngineCore::collect(std::span<const std::int64_t> requests) { parts_->collect(requests); }

void EngineCore::finish_round() { parts_->rounds.finish(); }

Proposal EngineCore::proposal(std::uint32_t request) const {
  return parts_->proposals.offered(parts_->checked(request));
}

const EngineFigures& EngineCore::figures() const { return parts_->figures; }

void EngineCore::reset_figures() { parts_->figures = {}; }

MemoryShares EngineCore::memory() const { return parts_->windows.shares(); }

}  // namespace dspark
