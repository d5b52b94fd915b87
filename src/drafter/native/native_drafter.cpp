#include "drafter/native/native_drafter.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <vector>

#include "base/allowance.hpp"
#include "base/clock.hpp"
#include "base/log.hpp"
#include "base/memory.hpp"
#include "base/setting_error.hpp"
#include "drafter/checkpoint/spec.hpp"
#include "drafter/native/network.hpp"
#include "drafter/native/projection.hpp"

namespace dspark {
namespace native {
namespace {

constexpr unsigned kMaxThreads = 1024;
constexpr int kWarmUpSteps = 3;
/// The timing grows its contexts up to the window, but not once a step is this far beyond any deadline.
constexpr std::chrono::seconds kHopelessStep{1};
constexpr std::uint32_t kFirstTimedContext = 256;
constexpr std::uint32_t kTimedContextGrowth = 8;
/// It then adds requests, until they are all there or miss the deadline.
constexpr std::uint32_t kTimedRequestsGrowth = 4;
constexpr std::chrono::milliseconds kDefaultDeadline{50};

unsigned thread_count(unsigned asked) {
  if (asked > kMaxThreads)
    throw SettingError({"threads"}, fmt::format("{} threads are too many; give at most {}", asked, kMaxThreads));
  const unsigned cores = usable_cores();
  if (asked > cores) log::warn("{} threads are more than the {} cores to be had, which slows every step", asked, cores);
  return asked == 0 ? cores : asked;
}

/// Quantised products round their inputs to 16 bits or fewer, so a cache of 16 bits loses next to nothing more.
KeyFormat key_format_for(WeightFormat weights) {
  return weights == WeightFormat::bf16 ? KeyFormat::float32 : KeyFormat::int16;
}

RowBuffer rounding_scratch(const checkpoint::Model& model, const Geometry& geometry, WeightFormat format) {
  const std::size_t widest =
      std::max({model.row_width(), model.query_width(), model.intermediate, 2 * model.markov_rank + model.hidden,
                model.is_autoregressive() ? 2 * model.hidden : 0});
  const std::size_t head_inputs = format == WeightFormat::int4 ? std::max(model.hidden, model.markov_rank) : 0;
  return {format == WeightFormat::bf16 ? 0 : max_pass_rows(model, geometry),
          std::max(rounded_width(widest), rounded_width(head_inputs, kTableBandWidth))};
}

class NativeDrafter final : public Drafter {
 public:
  NativeDrafter(const NativeOptions& options, const checkpoint::Checkpoint& checkpoint)
      : window_was_given_(options.given.window.has_value()),
        format_(options.weights),
        machine_{choose_kernels(options.instruction_set), ThreadPool(thread_count(options.threads)), {0, 0}},
        weights_(load_weights(checkpoint, machine_, format_)),
        position_bytes_(KeyCache::bytes_per_position(checkpoint.model(), key_format_for(format_))),
        spec_(checkpoint::spec_for(checkpoint.model(), options.given, {memory_room().bytes, position_bytes_})),
        projection_(checkpoint),
        network_(checkpoint.model(), spec_.geometry, weights_, key_format_for(format_), machine_),
        max_model_len_(spec_.max_model_len) {
    machine_.rounded_input = rounding_scratch(checkpoint.model(), spec_.geometry, format_);
    if (!options.given.identity) spec_.identity = checkpoint.identity();
  }

  [[nodiscard]] Spec spec() const override { return spec_; }
  [[nodiscard]] bool accepts_smaller_window() const override { return !window_was_given_; }
  [[nodiscard]] bool reads_step_ids() const override { return true; }

  [[nodiscard]] Projection row_projection() const override { return projection_.view(); }

  void prepare(const Arena& /*arena*/) override {
    const Geometry& geometry = spec_.geometry;
    const std::size_t cache_bytes = position_bytes_ * geometry.window * geometry.max_slots;
    if (cache_bytes > SlotMemory::kMaxResidentBytes) require_room(cache_bytes, "the full windows");
    const auto [requests, context] = time_full_windows();
    for (std::uint32_t slot = 0; slot < geometry.max_slots; ++slot) reset(slot);
    log::info("native drafter: {} weights, {}, {} threads; a step of {} requests with {} positions takes {} ms",
              format_name(), machine_.kernels.name, machine_.pool.size(), requests, context, whole_ms(warm_step_));
    if (warm_step_ > kDefaultDeadline) {
      log::warn(
          "a step of {} requests with {} positions takes {} ms, and clients give up after {} ms by default: for so "
          "many at once, raise their deadline, use a smaller window{} or give it more cores",
          requests, context, whole_ms(warm_step_), kDefaultDeadline.count(),
          format_ == WeightFormat::int4 ? "" : " or smaller weights,");
    }
  }

  void begin_session(std::uint32_t max_model_len, Mode /*mode*/) override { max_model_len_ = max_model_len; }

  void reset(std::uint32_t slot) override { network_.cache.reset(slot); }

  void step(const Batch& batch) override {
    network_.model.is_autoregressive() ? draft_one_by_one(network_, batch)
                                       : draft_in_blocks(network_, batch, max_model_len_ - 1);
    const auto failed = batch.results.failed.first(batch.entries.size());
    non_finite_entries_ += static_cast<std::uint64_t>(std::count(failed.begin(), failed.end(), 1));
  }

  [[nodiscard]] std::string stats() override {
    return fmt::format(
        R"({{"instruction_set": "{}", "threads": {}, "weights": "{}", "warm_step_ms": {}, "non_finite_entries": {}}})",
        machine_.kernels.name, machine_.pool.size(), format_name(),
        std::chrono::duration<double, std::milli>(warm_step_).count(), non_finite_entries_);
  }

 private:
  [[nodiscard]] std::string_view format_name() const {
    return std::array{"bf16", "int8", "int4"}.at(static_cast<std::size_t>(format_));
  }

  /// Sets `warm_step_`, and gives the number of requests and the context that it holds for.
  std::pair<std::uint32_t, std::uint32_t> time_full_windows() {
    const Geometry& geometry = spec_.geometry;
    std::uint32_t requests = std::min(kTimedRequestsGrowth, geometry.max_slots);
    std::uint32_t context = std::min(kFirstTimedContext, geometry.window);
    while (true) {
      warm_step_ = Duration::max();
      for (int round = 0; round < kWarmUpSteps; ++round) warm_step_ = std::min(warm_step_, rehearse(requests, context));
      if (context < geometry.window && warm_step_ <= kHopelessStep) {
        context = std::min(context * kTimedContextGrowth, geometry.window);
      } else if (requests < geometry.max_slots && warm_step_ <= kDefaultDeadline) {
        requests = std::min(requests * kTimedRequestsGrowth, geometry.max_slots);
      } else {
        return {requests, context};
      }
    }
  }

  /// Times the largest decode round of so many requests: all of their last drafts were accepted.
  Duration rehearse(std::uint32_t requests, std::int64_t anchor_pos) {
    const Geometry& geometry = spec_.geometry;
    const std::uint32_t new_rows = std::min({1 + geometry.num_spec, geometry.window, geometry.max_rows / requests});
    std::vector<Entry> entries;
    for (std::uint32_t slot = 0; slot < requests; ++slot) {
      entries.push_back({.range = {0, anchor_pos},
                         .first_pos = anchor_pos - new_rows,
                         .anchor_pos = anchor_pos,
                         .slot = slot,
                         .row_count = new_rows,
                         .wanted = geometry.num_spec});
    }
    const std::vector<std::byte> rows(new_rows * RowFormat::of(geometry).row_bytes());
    std::vector<std::int32_t> ids(std::size_t{requests} * geometry.num_spec);
    std::vector<float> confidences(ids.size());
    std::vector<std::uint8_t> failed(requests);
    Batch batch;
    batch.entries = entries;
    batch.rows = rows;
    batch.format = RowFormat::of(geometry);
    batch.results.ids = ids;
    batch.results.confidences = confidences;
    batch.results.failed = failed;

    const Time start = Clock::now();
    step(batch);
    return Clock::now() - start;
  }

  bool window_was_given_;
  WeightFormat format_;
  Machine machine_;
  Weights weights_;
  std::size_t position_bytes_;
  Spec spec_;
  OfferedProjection projection_;
  Network network_;
  std::int64_t max_model_len_;
  Duration warm_step_{};
  std::uint64_t non_finite_entries_ = 0;
};

}  // namespace
}  // namespace native

std::unique_ptr<Drafter> make_native_drafter(const NativeOptions& options) {
  checkpoint::Checkpoint checkpoint(options.source);
  // Before the weights, which may have to be downloaded.
  checkpoint::spec_for(checkpoint.model(), options.given);
  checkpoint.require_native();
  checkpoint.borrow();
  checkpoint.require_native();
  return std::make_unique<native::NativeDrafter>(options, checkpoint);
}

}  // namespace dspark
